# Prometheus alert rules for Headrace. docs/guides/monitoring.md says how to load them.
groups:
  - name: headrace
    rules:
      - alert: HeadraceNotScraped
        expr: absent(headrace_redis_up)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus gets no metrics from Flower, so no other alert can fire.
      - alert: HeadraceRedisDown
        expr: headrace_redis_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis does not answer, so no table is written.
      - alert: HeadraceRedisRefusesWrites
        expr: headrace_redis_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis refuses writes. Its disk may be full.
      - alert: HeadraceBeatDown
        expr: headrace_parts{role="beat"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No beat is alive, so landing folders and maintenance wait.
      - alert: HeadraceMaintenanceDown
        expr: headrace_parts{role="maintenance"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No maintenance worker is alive, so the tables are not compacted.
      - alert: HeadraceGroupDown
        expr: headrace_group_up == 0 and on (job, instance, group) headrace_table_shards > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Group {{ $labels.group }} has shards but no live worker.
      - alert: HeadraceMigrationFailed
        expr: headrace_migration{state="failed"} == 1
        labels: {severity: warning}
        annotations:
          summary: The last migration failed. See headrace rebalance --status.
      - alert: HeadraceConfigMistake
        expr: headrace_config_mistakes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A part of headrace.toml is not taken up. See headrace status.
      - alert: HeadraceTableFailing
        expr: headrace_table_failures > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A task for {{ $labels.table }} keeps failing. See headrace status.
      - alert: HeadraceTableLagging
        expr: headrace_table_lag_seconds > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.table }} is over five minutes behind its input."
      - alert: HeadraceFoldersUnlisted
        expr: headrace_table_unlisted_seconds > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Nothing has looked at the landing folders of {{ $labels.table }} lately.
      - alert: HeadraceFileRejected
        expr: headrace_table_rejected_files > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} has a rejected file in its folders. See headrace files."
      - alert: HeadraceColumnsMissing
        expr: headrace_table_missing_columns > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} has loaded a file that lacks some of its columns."
      - alert: HeadraceReaderDown
        expr: headrace_source_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.source }} has no live reader, so its slot retains the server's log."
      - alert: HeadraceSourceFailing
        expr: headrace_source_failures > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The reader of {{ $labels.source }} keeps failing. See headrace status.
      - alert: HeadraceSlotRetainsLog
        expr: headrace_source_retained_log_bytes > headrace_source_max_retained_log_bytes / 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The slot of {{ $labels.source }} retains over half of max_retained_log.
      - alert: HeadracePartitionLagging
        expr: headrace_topic_lag_messages > 0 and on (job, instance, table, topic) headrace_topic_lag_seconds > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} is {{ $value }} messages behind {{ $labels.topic }}, partition {{ $labels.partition }}."
      - alert: HeadraceTombstonesExpiring
        expr: headrace_topic_lag_seconds > headrace_topic_tombstone_retention_seconds / 2
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.table }} is so far behind {{ $labels.topic }} that it may miss deletes."
      - alert: HeadraceSubscriptionLagging
        expr: headrace_subscription_lag_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} is over an hour behind {{ $labels.table }}."
