# promtool test rules deploy/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a takeover with a short gap is quiet
    interval: 1m
    input_series:
      - series: outbox_cdc_active{slot="orders", instance="a"}
        values: 1x4 stale
      - series: outbox_cdc_active{slot="orders", instance="b"}
        values: 0x5 1x10
    alert_rule_test:
      - alertname: OutboxNoActiveRelay
        eval_time: 5m
        exp_alerts: []
      - alertname: OutboxNoActiveRelay
        eval_time: 7m
        exp_alerts: []
      - alertname: OutboxNoActiveRelay
        eval_time: 15m
        exp_alerts: []
      - alertname: OutboxMetricsAbsent
        eval_time: 15m
        exp_alerts: []

  - name: only standbys are left
    interval: 1m
    input_series:
      - series: outbox_cdc_active{slot="orders", instance="a"}
        values: 1x4 0x10
      - series: outbox_cdc_active{slot="orders", instance="b"}
        values: 0x15
    alert_rule_test:
      - alertname: OutboxNoActiveRelay
        eval_time: 6m
        exp_alerts: []
      - alertname: OutboxNoActiveRelay
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, slot: orders}
            exp_annotations:
              summary: No relay is active on orders. Read the relays' last log lines.

  - name: every relay of one slot is gone while another slot is healthy
    interval: 1m
    input_series:
      - series: outbox_cdc_active{slot="orders", instance="a"}
        values: 1x4 stale
      - series: outbox_cdc_active{slot="orders", instance="b"}
        values: 0x4 stale
      - series: outbox_cdc_active{slot="invoices", instance="c"}
        values: 1x60
    alert_rule_test:
      - alertname: OutboxNoActiveRelay
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, slot: orders}
            exp_annotations:
              summary: No relay is active on orders. Read the relays' last log lines.
      - alertname: OutboxNoActiveRelay
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, slot: orders}
            exp_annotations:
              summary: No relay is active on orders. Read the relays' last log lines.

  - name: every relay stays gone for more than a day
    interval: 1m
    input_series:
      - series: outbox_cdc_active{slot="orders", instance="a"}
        values: 1x4 stale
    alert_rule_test:
      - alertname: OutboxNoActiveRelay
        eval_time: 23h
        exp_alerts:
          - exp_labels: {severity: critical, slot: orders}
            exp_annotations:
              summary: No relay is active on orders. Read the relays' last log lines.
      - alertname: OutboxMetricsAbsent
        eval_time: 23h
        exp_alerts: []
      - alertname: OutboxNoActiveRelay
        eval_time: 25h
        exp_alerts: []
      - alertname: OutboxMetricsAbsent
        eval_time: 25h
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus has no metrics from any relay. Check --listen and the scrape job.

  - name: no relay was ever scraped
    interval: 1m
    alert_rule_test:
      - alertname: OutboxMetricsAbsent
        eval_time: 1m
        exp_alerts: []
      - alertname: OutboxMetricsAbsent
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus has no metrics from any relay. Check --listen and the scrape job.

  - name: a link that is down counts only on the active relay
    interval: 1m
    input_series:
      - series: outbox_cdc_active{slot="orders", instance="a"}
        values: 1x20
      - series: outbox_cdc_active{slot="orders", instance="b"}
        values: 0x20
      - series: outbox_cdc_link_up{slot="orders", instance="a", link="postgres"}
        values: 1x20
      - series: outbox_cdc_link_up{slot="orders", instance="a", link="broker"}
        values: 1x9 0x10
      - series: outbox_cdc_link_up{slot="orders", instance="b", link="broker"}
        values: 0x20
    alert_rule_test:
      - alertname: OutboxLinkDown
        eval_time: 9m
        exp_alerts: []
      - alertname: OutboxLinkDown
        eval_time: 14m
        exp_alerts: []
      - alertname: OutboxLinkDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, link: broker, slot: orders}
            exp_annotations:
              summary: The broker link of orders is down. Run outbox-cdc doctor.

  - name: a message waits through a takeover, and is then delivered
    interval: 1m
    input_series:
      - series: outbox_cdc_oldest_pending_age_seconds{slot="orders", instance="a"}
        values: 0+60x6 stale
      - series: outbox_cdc_oldest_pending_age_seconds{slot="orders", instance="b"}
        values: 0x6 420 480 0
    alert_rule_test:
      - alertname: OutboxOldestMessageTooOld
        eval_time: 7m
        exp_alerts: []
      - alertname: OutboxOldestMessageTooOld
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, slot: orders}
            exp_annotations:
              summary: A message on orders has waited 8m 0s. Run outbox-cdc status.
      - alertname: OutboxOldestMessageTooOld
        eval_time: 9m
        exp_alerts: []

  - name: lag grows by 16 MiB a minute
    interval: 1m
    input_series:
      - series: outbox_cdc_slot_lag_bytes{slot="orders", instance="a"}
        values: 0+16777216x40
      - series: outbox_cdc_slot_lag_bytes{slot="orders", instance="b"}
        values: 0x40
    alert_rule_test:
      - alertname: OutboxBacklogGrowing
        eval_time: 20m
        exp_alerts: []
      - alertname: OutboxBacklogGrowing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, slot: orders}
            exp_annotations:
              summary: orders is 480MiB behind and losing ground. Run outbox-cdc status.

  - name: lag that is small, or that drains after a burst, is quiet
    interval: 1m
    input_series:
      - series: outbox_cdc_slot_lag_bytes{slot="orders", instance="a"}
        values: 0+1000x60
      - series: outbox_cdc_slot_lag_bytes{slot="invoices", instance="c"}
        values: 0x14 4000000000-10000000x45
    alert_rule_test:
      - alertname: OutboxBacklogGrowing
        eval_time: 30m
        exp_alerts: []
      - alertname: OutboxBacklogGrowing
        eval_time: 60m
        exp_alerts: []

  - name: one refused message stalls the slot
    interval: 1m
    input_series:
      - series: outbox_cdc_messages_published_total{slot="orders", instance="a"}
        values: 500x20
      - series: outbox_cdc_messages_refused_total{slot="orders", instance="a", reason="unroutable"}
        values: 0+12x20
      - series: outbox_cdc_messages_refused_total{slot="orders", instance="a", reason="rejected"}
        values: 0x20
    alert_rule_test:
      - alertname: OutboxRefusalRateHigh
        eval_time: 10m
        exp_alerts: []
      - alertname: OutboxRefusalRateHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, reason: unroutable, slot: orders}
            exp_annotations:
              summary: Messages on orders keep being refused as unroutable. Run outbox-cdc status.

  - name: rare refusals under load, or one burst of them, are quiet
    interval: 1m
    input_series:
      - series: outbox_cdc_messages_published_total{slot="orders", instance="a"}
        values: 0+6000x30
      - series: outbox_cdc_messages_refused_total{slot="orders", instance="a", reason="rejected"}
        values: 0+12x30
      - series: outbox_cdc_messages_refused_total{slot="orders", instance="a", reason="unroutable"}
        values: 0x4 9000x25
    alert_rule_test:
      - alertname: OutboxRefusalRateHigh
        eval_time: 8m
        exp_alerts: []
      - alertname: OutboxRefusalRateHigh
        eval_time: 16m
        exp_alerts: []
      - alertname: OutboxRefusalRateHigh
        eval_time: 30m
        exp_alerts: []

  - name: held messages alert once they are out of attempts, until an operator clears them
    interval: 1m
    input_series:
      - series: outbox_cdc_held_messages{slot="orders", instance="a"}
        values: 3x4 0x5
      - series: outbox_cdc_failed_messages{slot="orders", instance="a"}
        values: 0x4 3x2 0x2
      - series: outbox_cdc_failed_messages{slot="orders", instance="b"}
        values: 0x10
    alert_rule_test:
      - alertname: OutboxHeldMessagesFailed
        eval_time: 4m
        exp_alerts: []
      - alertname: OutboxHeldMessagesFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, slot: orders}
            exp_annotations:
              summary: "Held messages on orders are out of attempts: 3. Run outbox-cdc held list."
      - alertname: OutboxHeldMessagesFailed
        eval_time: 8m
        exp_alerts: []

  - name: a slot uses up its WAL limit, and goes past it
    interval: 1m
    input_series:
      - series: outbox_cdc_slot_retained_wal_bytes{slot="orders", instance="a"}
        values: 0+100000000x11
      - series: outbox_cdc_slot_safe_wal_bytes{slot="orders", instance="a"}
        values: 1000000000-100000000x11
      - series: outbox_cdc_slot_retained_wal_bytes{slot="orders", instance="b"}
        values: 0x11
      - series: outbox_cdc_slot_safe_wal_bytes{slot="orders", instance="b"}
        values: +Inf+0x11
    alert_rule_test:
      - alertname: OutboxSlotNearInvalidation
        eval_time: 7m
        exp_alerts: []
      - alertname: OutboxSlotNearInvalidation
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, slot: orders}
            exp_annotations:
              summary: orders has used 90% of its WAL limit. Restore delivery or raise max_slot_wal_keep_size.
      - alertname: OutboxSlotNearInvalidation
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, slot: orders}
            exp_annotations:
              summary: orders has used 110% of its WAL limit. Restore delivery or raise max_slot_wal_keep_size.

  - name: a slot without a limit threatens the disk, not itself
    interval: 1m
    input_series:
      - series: outbox_cdc_slot_retained_wal_bytes{slot="orders", instance="a"}
        values: 0+1073741824x20
      - series: outbox_cdc_slot_safe_wal_bytes{slot="orders", instance="a"}
        values: +Inf+0x20
    alert_rule_test:
      - alertname: OutboxSlotNearInvalidation
        eval_time: 20m
        exp_alerts: []
      - alertname: OutboxSlotRetainsMuchWal
        eval_time: 10m
        exp_alerts: []
      - alertname: OutboxSlotRetainsMuchWal
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, slot: orders}
            exp_annotations:
              summary: orders retains 20GiB of WAL. Check the database's free disk.

  - name: a burst of one aggregate is quiet, and a slowdown that lasts is not
    interval: 1m
    input_series:
      - series: outbox_cdc_slowed_by_aggregate_order{slot="orders", instance="a"}
        values: 1x9 0x4 1x25
      - series: outbox_cdc_slowed_by_aggregate_order{slot="orders", instance="b"}
        values: 0x40
    alert_rule_test:
      - alertname: OutboxSlowedByAggregateOrder
        eval_time: 9m
        exp_alerts: []
      - alertname: OutboxSlowedByAggregateOrder
        eval_time: 29m
        exp_alerts: []
      - alertname: OutboxSlowedByAggregateOrder
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, slot: orders}
            exp_annotations:
              summary: orders is falling behind to keep each aggregate in order. Run outbox-cdc status.

  - name: a standby's restart is quiet, and confirms that stay withheld are not
    interval: 1m
    input_series:
      - series: outbox_cdc_confirms_withheld{slot="orders", instance="a"}
        values: 1x2 0x6 1x30
      - series: outbox_cdc_confirms_withheld{slot="orders", instance="b"}
        values: 0x40
    alert_rule_test:
      - alertname: OutboxConfirmsWithheld
        eval_time: 2m
        exp_alerts: []
      - alertname: OutboxConfirmsWithheld
        eval_time: 14m
        exp_alerts: []
      - alertname: OutboxConfirmsWithheld
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, slot: orders}
            exp_annotations:
              summary: >-
                orders keeps its WAL, because synchronous_standby_names matches the relay.
                List the standbys there by name.

  - name: a tenant in the middle of its migration is quiet, and tables that keep waiting are not
    interval: 1m
    input_series:
      - series: outbox_cdc_waiting_tables{slot="orders", instance="a"}
        values: 1x1 0x7 2x30
      - series: outbox_cdc_waiting_tables{slot="orders", instance="b"}
        values: 0x40
    alert_rule_test:
      - alertname: OutboxTablesWaiting
        eval_time: 1m
        exp_alerts: []
      - alertname: OutboxTablesWaiting
        eval_time: 14m
        exp_alerts: []
      - alertname: OutboxTablesWaiting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, slot: orders}
            exp_annotations:
              summary: "New tables of orders are not being relayed: 2. Run outbox-cdc status."
