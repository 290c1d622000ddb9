# Every Postgres node reports the same message counts, so they are aggregated with `max`. Consumer and refused-push
# counts are per node, so they are summed. Dead-letter queues, matched by name, are expected to have a backlog.
groups:
  - name: siding
    rules:
      - alert: SidingDeadLetters
        expr: max by (job, app, queue) (siding_messages{state="dead"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}/{{ $labels.queue }} has {{ $value }} dead letters"

      - alert: SidingBacklogIsOld
        expr: max by (job, app, queue) (siding_oldest_ready_seconds{queue!~".*[.-](dead|dlq)"}) > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A message has waited {{ $value | humanizeDuration }} in {{ $labels.app }}/{{ $labels.queue }}"

      # A short-polling client is not counted as a consumer between requests, so the delivery rate is checked too.
      - alert: SidingNoConsumers
        expr: |
          max by (job, app, queue) (siding_messages{state="ready", queue!~".*[.-](dead|dlq)"}) > 0
          and sum by (job, app, queue) (siding_consumers) == 0
          and sum by (job, app, queue) (increase(siding_delivered_total[5m])) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "No consumer is reserving messages from {{ $labels.app }}/{{ $labels.queue }}"

      - alert: SidingRefusingPushes
        expr: sum by (job, app, queue) (increase(siding_refused_total[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}/{{ $labels.queue }} is refusing pushes at a limit"

      - alert: SidingDiskIsLow
        expr: siding_store_free_disk_bytes < 1e9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize }}B of free disk space"

      - alert: SidingStoreIsFull
        expr: siding_store_refusing == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is out of disk or memory, and refuses every push"

      - alert: SidingIsDown
        expr: siding_store_up == 0 or up{job="siding"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is unreachable, or its store is unavailable"
