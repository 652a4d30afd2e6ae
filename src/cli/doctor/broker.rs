//! The checks on RabbitMQ.

use super::findings::Findings;
use crate::{
    cli::flags::Global,
    net::{RESPONSE_TIMEOUT, is_local, within},
    outbox::{
        definition::{Definition, StreamTarget},
        failure::{Failure, Result},
        refusal::{Reason, Refusal},
    },
    rabbitmq::{
        AmqpPublisher, Destination, PublishProbe, PublisherProbe, StreamProbe,
        endpoint::{Endpoint, is_older},
    },
};

const CLIENT_NAME: &str = "outbox-cdc doctor";
/// Stands in for a routing key that depends on the row.
const SAMPLE_KEY: &str = "outbox-cdc.doctor";

pub async fn examine(findings: &mut Findings, global: &Global, definition: &Definition) -> Result<()> {
    let nodes = global.broker(definition.stream.as_ref())?.endpoints()?;
    let mut failures = Vec::new();
    for node in &nodes {
        let examined = match &definition.stream {
            Some(target) => stream(findings, global, node, target).await,
            None => amqp(findings, node, definition).await,
        };
        match (examined, &node.tls) {
            (Err(failure), _) => failures.push(failure.during(node)),
            (Ok(()), Some(tls)) if !tls.check_name => findings.warn(
                "broker TLS",
                "encrypted, but the server's name is not verified",
                "use verify=verify_peer, and do not disable server_name_indication",
            ),
            (Ok(()), Some(_)) => findings.ok("broker TLS", "encrypted, and the server is verified"),
            (Ok(()), None) if is_local(&node.host) => findings.ok("broker TLS", "none, on this machine"),
            (Ok(()), None) => {
                findings.warn("broker TLS", "the connection is not encrypted", "use amqps:// or rabbitmq-stream+tls://")
            }
        }
    }
    let some_answer = failures.len() < nodes.len();
    for failure in failures {
        if some_answer && failure.is_transient() {
            let remedy = failure.remedy().unwrap_or("bring the node back");
            findings.warn("broker", failure.cause(), format!("{remedy}; the relay uses the others meanwhile"));
        } else {
            findings.fault("broker", failure);
        }
    }
    Ok(())
}

fn describe(node: &Endpoint, version: &str) -> String {
    format!("{node}, version {version}, user {}, vhost {}", node.user, node.vhost)
}

fn rabbitmq_version(findings: &mut Findings, node: &Endpoint, version: &str) {
    if is_older(version, [3, 10]) {
        let fix = "upgrade to RabbitMQ 3.10 or later, which is what the relay is tested with";
        findings.warn("broker", describe(node, version), fix);
    } else {
        findings.ok("broker", describe(node, version));
    }
}

fn is_fixed(template: &str) -> bool {
    !template.contains('{')
}

async fn amqp(findings: &mut Findings, node: &Endpoint, definition: &Definition) -> Result<()> {
    let mut publisher = AmqpPublisher::connect(node, CLIENT_NAME).await?;
    let version = publisher.server_version();
    if publisher.is_rabbitmq() {
        rabbitmq_version(findings, node, version);
    } else {
        findings.ok("broker", describe(node, version));
    }
    // Until 3.11, the queues of a node that is down leave the routing table, so nothing waits for them.
    if publisher.is_rabbitmq() && is_older(version, [3, 11]) {
        findings.warn(
            "classic queues",
            "in a cluster, this version acknowledges a message that a classic queue misses while its node is down, \
             if another queue takes it",
            "use quorum queues, or upgrade to RabbitMQ 3.11 or later; a single node is not affected",
        );
    }
    if within(RESPONSE_TIMEOUT, exchange(findings, &mut publisher, definition)).await? == PublishProbe::Blocked {
        let remedy = "clear its memory or disk alarm; see `rabbitmq-diagnostics alarms`";
        findings.fault("alarms", Failure::operator("the broker blocks publishers", remedy));
    } else {
        findings.ok("alarms", "none");
        tokio::time::timeout(RESPONSE_TIMEOUT, publisher.close()).await.ok();
    }
    Ok(())
}

/// Returns how the broker took the probe, which also shows an alarm.
async fn exchange(
    findings: &mut Findings,
    publisher: &mut AmqpPublisher,
    definition: &Definition,
) -> Result<PublishProbe> {
    let name = &definition.exchange;
    if !is_fixed(name) {
        findings.ok("exchange", format!("'{name}' depends on the row; each is declared when first needed"));
        return publisher.probe_publish("", SAMPLE_KEY).await;
    }
    let exists = publisher.has_exchange(name).await?;
    let undeclarable = if exists { None } else { publisher.probe_declare(name).await? };
    let is_key_fixed = is_fixed(&definition.routing_key);
    let probe = publisher.probe_publish(name, if is_key_fixed { &definition.routing_key } else { SAMPLE_KEY }).await?;
    let fault = |refusal: &Refusal| Failure::operator(&refusal.detail, refusal.remedy());
    match (&probe, undeclarable) {
        (_, Some(refusal)) => {
            let cause = format!("'{name}' does not exist and cannot be declared: {}", refusal.detail);
            findings.fault("exchange", Failure::operator(cause, Reason::NoDestination.remedy()));
        }
        (PublishProbe::Refused(refusal), _) if refusal.reason == Reason::Forbidden => {
            findings.fault("exchange", fault(refusal));
        }
        (PublishProbe::KeyRefused(refusal), _) if is_key_fixed => findings.fault("exchange", fault(refusal)),
        (PublishProbe::KeyRefused(_), _) => findings.warn(
            "exchange",
            format!("'{name}' exists, and a topic permission limits the routing keys that this user may write"),
            "check that it covers every key that a row can have, with `rabbitmqctl list_topic_permissions`",
        ),
        _ if exists => findings.ok("exchange", format!("'{name}' exists")),
        _ => {
            let fix = "the relay declares it; bind a queue to it, or messages wait";
            findings.warn("exchange", format!("'{name}' does not exist"), fix);
        }
    }
    Ok(probe)
}

async fn stream(findings: &mut Findings, global: &Global, node: &Endpoint, target: &StreamTarget) -> Result<()> {
    let mut probe = StreamProbe::connect(node, CLIENT_NAME).await?;
    rabbitmq_version(findings, node, probe.server_version());
    findings.ok("stream plugin", "rabbitmq_stream answers");
    let name = &target.name;
    let streams = match probe.destination(target).await {
        Ok(Destination::Existing(streams)) => {
            if streams == [name.as_str()] {
                findings.ok("stream", format!("{name} is a stream"));
            } else {
                findings.ok("stream", format!("{name} is a super stream with {} partitions", streams.len()));
            }
            streams
        }
        Ok(Destination::Missing(streams)) => {
            missing_stream(findings, name, taken_names(global, node, &streams).await);
            streams
        }
        Err(failure) => {
            findings.fault("stream", failure);
            Vec::new()
        }
    };
    if !streams.is_empty() {
        let access = stream_access(findings, &mut probe, &streams).await;
        findings.note("stream access", access, |granted| format!("the user may {granted}"));
    }
    tokio::time::timeout(RESPONSE_TIMEOUT, probe.close()).await.ok();
    Ok(())
}

fn missing_stream(findings: &mut Findings, name: &str, taken: Option<Vec<String>>) {
    match taken {
        Some(taken) if taken.is_empty() => findings.ok("stream", format!("{name} will be created at first start")),
        Some(taken) => {
            let cause = format!("{name} cannot be created, because another queue has the name {}", taken.join(", "));
            findings.fault("stream", Failure::operator(cause, "choose another --stream"));
        }
        None => {
            let unless =
                "unless another kind of queue has its name; give doctor this broker's --amqp-url to check that";
            findings.ok("stream", format!("{name} will be created at first start, {unless}"));
        }
    }
}

/// Those of the names that a queue has. Only AMQP shows queues of other kinds, so this is `None` unless the AMQP
/// URL leads to the same host and vhost.
async fn taken_names(global: &Global, stream_node: &Endpoint, names: &[String]) -> Option<Vec<String>> {
    let nodes = global.broker(None).ok()?.endpoints().ok()?;
    let node = nodes.iter().find(|node| node.host == stream_node.host && node.vhost == stream_node.vhost)?;
    let mut amqp = AmqpPublisher::connect(node, CLIENT_NAME).await.ok()?;
    let mut taken = Vec::new();
    for name in names {
        if within(RESPONSE_TIMEOUT, amqp.has_queue(name)).await.ok().flatten()? {
            taken.push(name.clone());
        }
    }
    tokio::time::timeout(RESPONSE_TIMEOUT, amqp.close()).await.ok();
    Some(taken)
}

/// Notes whether there is an alarm, and returns what the user is known to be allowed.
async fn stream_access(findings: &mut Findings, probe: &mut StreamProbe, streams: &[String]) -> Result<&'static str> {
    let mut granted = "write and read";
    let mut alarm = None;
    for stream in streams {
        if let PublisherProbe::Blocked(failure) = probe.probe_publisher(stream).await? {
            granted = "read; the alarm hides whether it may write";
            alarm = Some(failure);
            break;
        }
    }
    match alarm {
        Some(failure) => findings.fault("alarms", failure),
        None => findings.ok("alarms", "none that blocks a stream"),
    }
    for stream in streams {
        probe.check_read(stream).await?;
    }
    Ok(granted)
}
