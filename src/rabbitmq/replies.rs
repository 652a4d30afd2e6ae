//! Sorts the broker's reply codes into kinds of failure, and into refusals of one message.

use rabbitmq_stream_protocol::ResponseCode as Code;

use crate::outbox::{
    failure::{Failure, Report},
    refusal::{Reason, Refusal},
};

/// The reply with which RabbitMQ closed, or declined, an AMQP connection.
pub fn amqp_connection(code: u16, text: &str) -> Failure {
    match code {
        403 => Failure::LoginRefused(Report::new(text, "correct the user or password in --amqp-url")),
        530 if !text.contains("limit") => Failure::operator(
            text,
            "correct the vhost in --amqp-url, or grant access with `rabbitmqctl set_permissions`",
        ),
        _ => Failure::outage(text),
    }
}

/// The reply with which RabbitMQ closed a channel. `None` means that no message is to blame.
pub fn amqp_channel(code: u16, text: &str) -> Option<Refusal> {
    let reason = match code {
        403 => Reason::Forbidden,
        404 => Reason::NoDestination,
        311 => Reason::TooLarge,
        406 if text.contains("message size") => Reason::TooLarge,
        406 => Reason::Invalid,
        _ => return None,
    };
    Some(Refusal::new(reason, text))
}

/// An answer of the stream protocol other than "OK".
pub fn stream(code: &Code) -> Failure {
    let cause = format!("the broker answered {code:?}");
    match code {
        Code::AuthenticationFailure
        | Code::AuthenticationFailureLoopback
        | Code::SaslMechanismNotSupported
        | Code::SaslError => Failure::LoginRefused(Report::new(cause, "correct the user or password in --stream-url")),
        Code::VirtualHostAccessFailure => {
            Failure::operator(cause, "correct the vhost in --stream-url, or grant access to it")
        }
        Code::AccessRefused => Failure::operator(
            cause,
            "let the broker user create and write to the stream, with `rabbitmqctl set_permissions`",
        ),
        Code::PreconditionFailed => {
            Failure::operator(cause, "check that --stream is a valid name, and not that of another kind of queue")
        }
        _ => Failure::outage(cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outages_are_retried_and_mistakes_are_not() {
        assert!(amqp_connection(320, "CONNECTION_FORCED").is_transient());
        assert!(amqp_connection(530, "connection limit (1) is reached").is_transient());
        assert!(!amqp_connection(530, "vhost x not found").is_transient());
        assert_eq!(amqp_channel(541, "INTERNAL_ERROR"), None);
    }
}
