//! The checks on RabbitMQ.

use super::findings::Findings;
use crate::{
    cli::flags::Global,
    net::{RESPONSE_TIMEOUT, is_local, within},
    outbox::{
        definition::{Definition, StreamTarget},
        failure::{Failure, Result},
        refusal::Reason,
        template::{self, Part},
    },
    rabbitmq::{
        amqp::{AmqpPublisher, Rehearsal},
        endpoint::{Endpoint, is_older},
        stream::{connection::Connection, topology},
    },
};

const CLIENT_NAME: &str = "outbox-cdc doctor";

pub async fn examine(findings: &mut Findings, global: &Global, definition: &Definition) -> Result<()> {
    let nodes = global.broker(definition.stream.as_ref())?.endpoints()?;
    let mut failures = Vec::new();
    for node in &nodes {
        let examined = match &definition.stream {
            Some(target) => stream(findings, node, target).await,
            None => amqp(findings, node, &definition.exchange).await,
        };
        match (examined, &node.tls) {
            (Err(failure), _) => failures.push(failure.during(node)),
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
            findings.warn("broker", failure.cause(), "bring the node back; the relay uses the others meanwhile");
        } else {
            findings.fault("broker", failure);
        }
    }
    Ok(())
}

fn version(findings: &mut Findings, node: &Endpoint, version: &str) {
    let detail = format!("{node}, version {version}, user {}, vhost {}", node.user, node.vhost);
    if is_older(version, [3, 10]) {
        findings.warn("broker", detail, "upgrade to RabbitMQ 3.10 or later, which is what the relay is tested with");
    } else {
        findings.ok("broker", detail);
    }
}

async fn amqp(findings: &mut Findings, node: &Endpoint, exchange: &str) -> Result<()> {
    let mut publisher = AmqpPublisher::connect(node, CLIENT_NAME).await?;
    version(findings, node, publisher.server_version());
    let is_fixed =
        template::parse(exchange).is_ok_and(|parts| parts.iter().all(|part| matches!(part, Part::Literal(_))));
    let exists = is_fixed && within(RESPONSE_TIMEOUT, publisher.has_exchange(exchange)).await?;
    let rehearsal = within(RESPONSE_TIMEOUT, publisher.rehearse(if exists { exchange } else { "" })).await?;
    match &rehearsal {
        // A refusal by topic permission is about the made-up routing key, and says nothing of the real ones.
        Rehearsal::Refused(refusal)
            if exists && refusal.reason == Reason::Forbidden && !refusal.detail.contains("topic") =>
        {
            findings.fault("exchange", Failure::operator(&refusal.detail, refusal.reason.remedy()));
        }
        _ if exists => findings.ok("exchange", format!("'{exchange}' exists")),
        _ if is_fixed => {
            let fix = "the relay declares it if its user may; bind a queue to it, or messages wait";
            findings.warn("exchange", format!("'{exchange}' does not exist"), fix);
        }
        _ => findings.ok("exchange", format!("'{exchange}' depends on the row; each is declared when first needed")),
    }
    if rehearsal == Rehearsal::Blocked {
        findings.fault(
            "alarms",
            Failure::operator(
                "the broker blocks publishers",
                "clear its memory or disk alarm; see `rabbitmq-diagnostics alarms`",
            ),
        );
    } else {
        findings.ok("alarms", "none");
        tokio::time::timeout(RESPONSE_TIMEOUT, publisher.close()).await.ok();
    }
    Ok(())
}

async fn stream(findings: &mut Findings, node: &Endpoint, target: &StreamTarget) -> Result<()> {
    let mut connection = Connection::open(node, CLIENT_NAME).await?;
    version(findings, node, &connection.server_version);
    findings.ok("stream plugin", "rabbitmq_stream answers");
    let streams = topology::find(&mut connection, &target.name).await?;
    let name = &target.name;
    match streams.len() {
        0 => findings.ok("stream", format!("{name} will be created at first start")),
        count => {
            let shape = if streams == [name.clone()] {
                "a stream".into()
            } else {
                format!("a super stream with {count} partitions")
            };
            findings.note("stream", topology::check_partitions(target, &streams), |()| format!("{name} is {shape}"));
        }
    }
    tokio::time::timeout(RESPONSE_TIMEOUT, connection.close()).await.ok();
    Ok(())
}
