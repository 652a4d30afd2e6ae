//! Sorts the stream protocol's response codes into outages and an operator's mistakes.
//!
//! A response has a code and no text, and a code means different things for different requests. The meanings are
//! those of `rabbit_stream_reader` in RabbitMQ 3.10 to 4.3. No code is ever about one message.

use rabbitmq_stream_protocol::ResponseCode as Code;

use crate::outbox::failure::{Failure, Report, Result};

/// From this release on, the stream port enforces connection limits and turns clients away from a stopped vhost.
const ENFORCES_LIMITS: [u32; 3] = [4, 2, 7];

/// The request that a code answers. Most name a stream.
#[derive(Clone, Copy)]
pub enum Asked<'a> {
    LogIn,
    OpenVhost { vhost: &'a str, server_version: &'a str },
    Describe(&'a str),
    Route(&'a str),
    Create(&'a str),
    CreateSuperStream(&'a str),
    DeclarePublisher(&'a str),
    LastPublishingId(&'a str),
}

pub fn check(asked: Asked<'_>, code: &Code) -> Result<()> {
    Err(match (asked, code) {
        (_, Code::Ok) => return Ok(()),
        (Asked::LogIn, Code::AuthenticationFailure | Code::SaslError) => Failure::LoginRefused(Report::new(
            "the broker refused the login",
            "correct the user or password in --stream-url",
        )),
        (Asked::LogIn, Code::AuthenticationFailureLoopback) => Failure::LoginRefused(Report::new(
            "the broker lets this user log in only from its own machine",
            "put another user and password in --stream-url",
        )),
        (Asked::LogIn, Code::SaslMechanismNotSupported | Code::SaslChallange) => Failure::operator(
            "the broker does not offer the login mechanism",
            "add it to the broker's auth_mechanisms, or change auth_mechanism in --stream-url",
        ),
        (Asked::OpenVhost { vhost, server_version }, Code::VirtualHostAccessFailure) => {
            vhost_refused(vhost, server_version)
        }
        (Asked::Describe(name), Code::AccessRefused) => lacks("the write and read permissions", name),
        (Asked::Route(name), Code::AccessRefused) => {
            lacks("the write permission", &format!("{name} or one of its partitions"))
        }
        (Asked::Create(name), Code::AccessRefused) => lacks("the configure permission", name),
        (Asked::CreateSuperStream(name), Code::AccessRefused) => {
            lacks("the configure, write or read permission", &format!("{name} or one of its partitions"))
        }
        (Asked::DeclarePublisher(name), Code::AccessRefused) => lacks("the write permission", name),
        (Asked::LastPublishingId(name), Code::AccessRefused) => {
            lacks("the read permission", &format!("{name}, which deduplication needs"))
        }
        (Asked::Create(name) | Asked::CreateSuperStream(name), Code::PreconditionFailed) => Failure::operator(
            format!(
                "the broker will not create the stream {name}: another kind of queue has that name, \
                 the name is reserved, or the vhost has reached its queue limit"
            ),
            "choose another --stream, or see which it is in the broker's log",
        ),
        // Its other causes are an id or a name that this connection has used already, and an overlong name.
        (Asked::DeclarePublisher(_), Code::PreconditionFailed) => {
            Failure::outage("the broker blocks publishers, because of a disk alarm")
                .with_remedy("free disk space on the broker to clear the alarm; see `rabbitmq-diagnostics alarms`")
        }
        (_, Code::StreamNotAvailable) => Failure::outage("the stream is not available"),
        (_, Code::StreamDoesNotExist) => Failure::outage("the stream has been deleted"),
        _ => Failure::outage(format!("the broker answered {code:?}")),
    })
}

fn lacks(permission: &str, object: &str) -> Failure {
    Failure::operator(
        format!("the broker user lacks {permission} on {object}"),
        "grant it with `rabbitmqctl set_permissions`",
    )
}

/// A broker that enforces limits gives one code for those and for a wrong vhost, so waiting has to cover both.
fn vhost_refused(vhost: &str, server_version: &str) -> Failure {
    let mistake = "correct the vhost in --stream-url, or grant access with `rabbitmqctl set_permissions`";
    let numbers = server_version.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse::<u32>().ok());
    let numbers: Vec<u32> = numbers.collect();
    if !numbers.is_empty() && numbers[..] < ENFORCES_LIMITS[..] {
        return Failure::operator(format!("the vhost {vhost} does not exist, or the user may not use it"), mistake);
    }
    let cause = format!(
        "the broker will not open the vhost {vhost}: a connection limit is reached, the vhost is stopped or \
         does not exist, or the user may not use it"
    );
    Failure::outage(cause)
        .with_remedy(format!("the broker's log says which. Raise the limit, start the vhost, {mistake}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_vhost_is_waited_for_where_it_can_mean_a_limit() {
        for (server_version, is_outage) in
            [("3.10.8", false), ("4.2.6", false), ("4.2.7", true), ("4.3.1+2.g1", true), ("4.10.0", true), ("", true)]
        {
            let asked = Asked::OpenVhost { vhost: "v", server_version };
            let failure = check(asked, &Code::VirtualHostAccessFailure).unwrap_err();
            assert_eq!(failure.is_transient(), is_outage, "{server_version}");
        }
    }

    #[test]
    fn a_failed_precondition_is_an_alarm_for_a_publisher_and_a_mistake_for_a_new_stream() {
        assert!(check(Asked::DeclarePublisher("s"), &Code::PreconditionFailed).unwrap_err().is_transient());
        assert!(!check(Asked::Create("s"), &Code::PreconditionFailed).unwrap_err().is_transient());
    }
}
