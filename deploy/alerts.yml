# Prometheus alert rules. Each is aggregated by slot, so a takeover neither resets nor doubles an alert.
# The remedies are in docs/operations.md.
groups:
  - name: outbox-cdc
    rules:
      # A relay that exits takes its series along, so the slots are those seen in the last day.
      - alert: OutboxNoActiveRelay
        expr: |
          max by (slot) (max_over_time(outbox_cdc_active[1d]))
            unless on (slot) outbox_cdc_active == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No relay is active on {{ $labels.slot }}. Read the relays' last log lines.

      # Takes over when the rule above has forgotten every slot, and catches a scrape that never worked.
      - alert: OutboxMetricsAbsent
        expr: absent_over_time(outbox_cdc_active[1d])
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus has no metrics from any relay. Check --listen and the scrape job.

      - alert: OutboxLinkDown
        expr: min by (slot, link) (outbox_cdc_link_up and ignoring (link) outbox_cdc_active == 1) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.link }} link of {{ $labels.slot }} is down. Run outbox-cdc doctor.

      - alert: OutboxOldestMessageTooOld
        expr: max by (slot) (outbox_cdc_oldest_pending_age_seconds) > 300
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A message on {{ $labels.slot }} has waited {{ $value | humanizeDuration }}. Run outbox-cdc status.

      # In bytes, because the pending count is capped by the window. One burst satisfies the comparison for
      # ten minutes at most, which is less than `for`.
      - alert: OutboxBacklogGrowing
        expr: |
          max by (slot) (outbox_cdc_slot_lag_bytes) > 64 * 1024 * 1024
            and max by (slot) (outbox_cdc_slot_lag_bytes) > max by (slot) (outbox_cdc_slot_lag_bytes offset 10m)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.slot }} is {{ $value | humanize1024 }}B behind and losing ground. Run outbox-cdc status."

      # More than one refusal for a hundred messages published, which includes any refusal while stalled.
      - alert: OutboxRefusalRateHigh
        expr: |
          sum by (slot, reason) (rate(outbox_cdc_messages_refused_total[5m]))
            > on (slot) group_left ()
          sum by (slot) (rate(outbox_cdc_messages_published_total[5m])) / 100
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Messages on {{ $labels.slot }} keep being refused as {{ $labels.reason }}. Run outbox-cdc status.

      - alert: OutboxHeldMessagesFailed
        expr: max by (slot) (outbox_cdc_failed_messages) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Held messages on {{ $labels.slot }} are out of attempts: {{ $value }}. Run outbox-cdc held list."

      # Delivery goes on, and one burst ends by itself, so only a slowdown that lasts is worth a look.
      - alert: OutboxSlowedByAggregateOrder
        expr: max by (slot) (outbox_cdc_slowed_by_aggregate_order) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.slot }} is falling behind to keep each aggregate in order. Run outbox-cdc status."

      # Messages still flow, so no other alert fires until the WAL has piled up.
      - alert: OutboxConfirmsWithheld
        expr: max by (slot) (outbox_cdc_confirms_withheld) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.slot }} keeps its WAL, because synchronous_standby_names matches the relay.
            List the standbys there by name.

      # The rows of such a table are not in the relay, so OutboxOldestMessageTooOld does not see them.
      - alert: OutboxTablesWaiting
        expr: max by (slot) (outbox_cdc_waiting_tables) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "New tables of {{ $labels.slot }} are not being relayed: {{ $value }}. Run outbox-cdc status."

      # The share of max_slot_wal_keep_size in use. Without a limit the room is +Inf and the share is 0.
      - alert: OutboxSlotNearInvalidation
        expr: |
          max by (slot) (
            outbox_cdc_slot_retained_wal_bytes / (outbox_cdc_slot_retained_wal_bytes + outbox_cdc_slot_safe_wal_bytes)
          ) > 0.75
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.slot }} has used {{ $value | humanizePercentage }} of its WAL limit.
            Restore delivery or raise max_slot_wal_keep_size.

      # Without a limit the slot survives and the disk fills instead. Set this to suit the disk.
      - alert: OutboxSlotRetainsMuchWal
        expr: max by (slot) (outbox_cdc_slot_retained_wal_bytes) > 10 * 1024 * 1024 * 1024
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.slot }} retains {{ $value | humanize1024 }}B of WAL. Check the database's free disk."
