<settings>
  <!-- Some of Trino's dependencies name repositories of their own, and none of those is needed. -->
  <mirrors>
    <mirror>
      <id>nothing</id>
      <mirrorOf>*,!central</mirrorOf>
      <url>file:///dev/null</url>
      <blocked>true</blocked>
    </mirror>
  </mirrors>
</settings>
