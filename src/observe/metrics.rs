//! The metrics' names and meanings. Every label comes from a fixed list, or is the slot's name.

use std::sync::Arc;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text},
    metrics::{MetricType, counter::Counter, gauge::ConstGauge},
    registry::Registry,
};

use crate::{
    outbox::refusal::Reason,
    relay::progress::{Progress, Trouble},
};

pub struct Metrics(Registry);

impl Metrics {
    pub fn new(slot: String, progress: Arc<Progress>) -> Self {
        let mut registry = Registry::with_prefix_and_labels("outbox_cdc", [("slot".into(), slot.into())].into_iter());
        registry.register(
            "messages_published",
            "Messages that the broker has acknowledged",
            progress.published.clone(),
        );
        registry.register(
            "messages_retried",
            "Messages sent again after a refusal or a lost connection",
            progress.retried.clone(),
        );
        let allowed = progress.allowed_unroutable.clone();
        registry.register(
            "messages_allowed_unroutable",
            "Messages that no queue took, as --allow-unroutable permits",
            allowed,
        );
        registry.register(
            "messages_skipped",
            "Rows that were left out, as --skip-when says",
            progress.left_out.clone(),
        );
        registry.register(
            "commit_to_ack_seconds",
            "Time from the commit to the broker's acknowledgement",
            progress.commit_to_ack.clone(),
        );
        registry.register_collector(Box::new(AtScrape(progress)));
        Self(registry)
    }

    pub fn render(&self) -> String {
        let mut page = String::new();
        // Writing to a string cannot fail.
        text::encode(&mut page, &self.0).ok();
        page
    }
}

/// Read when scraped, so that an age is right even while the relay is stalled.
struct AtScrape(Arc<Progress>);

impl std::fmt::Debug for AtScrape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("AtScrape")
    }
}

impl Collector for AtScrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let (progress, now) = (&self.0, self.0.snapshot());
        let age =
            now.oldest_pending.map_or(0.0, |since| jiff::Timestamp::now().duration_since(since).as_secs_f64().max(0.0));
        let gauges = [
            ("active", "1 on the relay that owns the slot, 0 on a standby.", f64::from(now.active)),
            ("in_flight_messages", "Messages sent and not yet answered.", now.in_flight as f64),
            (
                "pending_messages",
                "Messages that are known to be waiting. A lower bound.",
                now.backfill_left.max(now.in_window as u64) as f64,
            ),
            ("held_messages", "Messages set aside and still being retried.", now.held.held as f64),
            ("failed_messages", "Held messages that are out of attempts.", now.held.failed as f64),
            ("scheduled_messages", "Messages that are stored until their available_at.", now.held.scheduled as f64),
            ("paused_event_types", "Event types whose messages an operator has set aside.", now.paused_types as f64),
            (
                "slowed_by_aggregate_order",
                "1 while keeping each aggregate's order makes the relay fall behind. The remedies are \
                 --max-in-flight-per-aggregate, --on-failure hold-aggregate and --stream.",
                f64::from(now.has(Trouble::Slowdown)),
            ),
            (
                "confirms_withheld",
                "1 while the slot is not moved, because synchronous_standby_names matches the relay.",
                f64::from(now.has(Trouble::CountsAsStandby)),
            ),
            ("tables", "Tables that are being relayed.", now.tables as f64),
            ("waiting_tables", "New tables that match --table and cannot be relayed yet.", now.waiting_tables as f64),
            ("oldest_pending_age_seconds", "Age of the oldest undelivered message that is not held.", age),
            ("slot_lag_bytes", "WAL that the slot has not confirmed.", now.lag_bytes as f64),
            ("slot_retained_wal_bytes", "WAL that Postgres keeps for the slot.", now.retained_bytes as f64),
            (
                "slot_safe_wal_bytes",
                "WAL that may be written before the slot is invalidated.",
                now.safe_bytes.map_or(f64::INFINITY, |bytes| bytes as f64),
            ),
        ];
        for (name, help, value) in gauges {
            ConstGauge::new(value).encode(encoder.encode_descriptor(name, help, None, MetricType::Gauge)?)?;
        }
        let links = [("postgres", now.postgres_up && !now.store_down), ("broker", now.broker_up)]
            .map(|(link, up)| (link, ConstGauge::new(i64::from(up))));
        family(&mut encoder, ("link_up", "Whether the link is connected."), "link", &links)?;
        let reconnects =
            [("postgres", progress.postgres_reconnects.clone()), ("broker", progress.broker_reconnects.clone())];
        family(&mut encoder, ("reconnects", "Attempts to connect again."), "link", &reconnects)?;
        let refused: [(&str, Counter); 6] =
            Reason::ALL.map(|reason| (reason.name(), progress.refused[reason as usize].clone()));
        family(
            &mut encoder,
            ("messages_refused", "Attempts that the broker, or its protocol, refused."),
            "reason",
            &refused,
        )
    }
}

fn family(
    encoder: &mut DescriptorEncoder,
    (name, help): (&str, &str),
    label: &str,
    members: &[(&str, impl EncodeMetric)],
) -> std::fmt::Result {
    let mut encoder = encoder.encode_descriptor(name, help, None, members[0].1.metric_type())?;
    members.iter().try_for_each(|(value, metric)| metric.encode(encoder.encode_family(&[(label, *value)])?))
}
