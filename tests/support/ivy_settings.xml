<!-- By default Spark also looks in Maven's local repository, where a POM without its jar fails it. -->
<ivysettings>
  <settings defaultResolver="central"/>
  <resolvers>
    <ibiblio name="central" m2compatible="true"/>
  </resolvers>
</ivysettings>
