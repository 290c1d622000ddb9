# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: each alert fires on its own condition, and not for a dead-letter queue or a polling consumer
    interval: 1m
    input_series:
      - { series: 'siding_messages{queue="a", state="dead"}', values: 2x20 }
      - { series: 'siding_messages{queue="a", state="ready"}', values: 9x20 }
      - { series: 'siding_consumers{queue="a"}', values: 0x20 }
      - { series: 'siding_delivered_total{queue="a"}', values: 5x20 }
      - { series: 'siding_refused_total{queue="a"}', values: 0+1x20 }
      - { series: 'siding_oldest_ready_seconds{queue="a"}', values: 1000x20 }
      - { series: 'siding_oldest_ready_seconds{queue="a.dead"}', values: 1000x20 }
      - { series: 'siding_messages{queue="polled", state="ready"}', values: 9x20 }
      - { series: 'siding_consumers{queue="polled"}', values: 0x20 }
      - { series: 'siding_delivered_total{queue="polled"}', values: 0+5x20 }
      - { series: 'siding_refused_total{queue="polled"}', values: 3x20 }
      - { series: siding_store_free_disk_bytes, values: 1000x20 }
      - { series: siding_store_refusing, values: 1x20 }
      - { series: siding_store_up, values: 0x20 }
    promql_expr_test:
      - expr: count by (alertname, queue) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="SidingDeadLetters", queue="a"}', value: 1 }
          - { labels: '{alertname="SidingBacklogIsOld", queue="a"}', value: 1 }
          - { labels: '{alertname="SidingNoConsumers", queue="a"}', value: 1 }
          - { labels: '{alertname="SidingRefusingPushes", queue="a"}', value: 1 }
          - { labels: '{alertname="SidingDiskIsLow"}', value: 1 }
          - { labels: '{alertname="SidingStoreIsFull"}', value: 1 }
          - { labels: '{alertname="SidingIsDown"}', value: 1 }
