//! Sorts AMQP reply codes into outages, an operator's mistakes, and refusals of one message.
//!
//! One code covers several of these, so the text has to decide. The texts are those of RabbitMQ 3.10 to 4.3
//! (`rabbit_reader`, `rabbit_channel`, `rabbit_access_control`) and of LavinMQ. They quote users' names for
//! vhosts, exchanges and keys, so each is recognised by a whole phrase, at its start or end where it can be.

use crate::outbox::{
    failure::{Failure, Report, Result},
    refusal::{Reason, Refusal},
};

const CONTENT_TOO_LARGE: u16 = 311;
const ACCESS_REFUSED: u16 = 403;
const NOT_FOUND: u16 = 404;
const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;
const INTERNAL_ERROR: u16 = 541;

/// The reply with which the broker closed, or declined, a connection.
pub fn connection_closed(code: u16, text: &str) -> Failure {
    let sentence = sentence(text);
    let outage = |remedy| Failure::outage(text).with_remedy(remedy);
    match code {
        ACCESS_REFUSED => Failure::LoginRefused(Report::new(text, "correct the user or password in --amqp-url")),
        NOT_ALLOWED if sentence.ends_with(") is reached") => {
            outage("close other connections, or raise the connection limit of the vhost, user or node")
        }
        NOT_ALLOWED if sentence.contains("has reached the maximum allowed") => {
            outage("close other channels, or raise the channel limit of the user or node")
        }
        NOT_ALLOWED if sentence.ends_with("cannot be queried, timeout") => Failure::outage(text),
        NOT_ALLOWED if is_backend_error(sentence) => backend_error(text),
        NOT_ALLOWED if sentence.contains("negotiated channel_max") => {
            Failure::operator(text, "set the broker's channel_max to 2 or more")
        }
        NOT_ALLOWED if sentence.contains("negotiated frame_max") => {
            Failure::operator(text, "take frame_max out of --amqp-url, or raise the broker's own")
        }
        NOT_ALLOWED => Failure::operator(
            text,
            "correct the vhost in --amqp-url, or grant access with `rabbitmqctl set_permissions`",
        ),
        INTERNAL_ERROR if sentence.ends_with("' is down") => outage("start the vhost with `rabbitmqctl restart_vhost`"),
        _ => Failure::outage(text),
    }
}

/// The reply with which the broker closed a channel. It is a failure if no message is to blame.
pub fn channel_closed(code: u16, text: &str) -> Result<Refusal> {
    let sentence = sentence(text);
    let refusal = |reason| Refusal::new(reason, text);
    match code {
        ACCESS_REFUSED if is_backend_error(sentence) => Err(backend_error(text)),
        ACCESS_REFUSED if is_about_topic(text) => Ok(refusal(Reason::Forbidden)
            .with_remedy("let the broker user write this routing key, with `rabbitmqctl set_topic_permissions`")),
        ACCESS_REFUSED if sentence.starts_with("cannot publish to internal") || sentence.ends_with("' is internal") => {
            Ok(refusal(Reason::Forbidden).with_remedy("publish to an exchange that is not declared as internal"))
        }
        ACCESS_REFUSED => Ok(refusal(Reason::Forbidden)),
        NOT_FOUND => Ok(refusal(Reason::NoDestination)),
        CONTENT_TOO_LARGE => Ok(refusal(Reason::TooLarge)),
        PRECONDITION_FAILED if sentence.starts_with("message size") => Ok(refusal(Reason::TooLarge)),
        // LavinMQ's answer to every publish while its disk is nearly full.
        PRECONDITION_FAILED if sentence.starts_with("Server low on disk space") => {
            Err(Failure::outage(text).with_remedy("free disk space on the broker"))
        }
        PRECONDITION_FAILED => Ok(refusal(Reason::Invalid)),
        _ => Err(Failure::outage(text)),
    }
}

/// Whether a topic permission refused the routing key, where the exchange itself may be written to.
pub fn is_about_topic(text: &str) -> bool {
    sentence(text).trim_start_matches("write ").starts_with("access to topic '")
}

/// The text without the code's name, as in `NOT_FOUND - no exchange`.
fn sentence(text: &str) -> &str {
    text.split_once(" - ").map_or(text, |(_, sentence)| sentence)
}

/// The broker could not decide on a permission: a token has expired, or a directory or web service is away.
fn is_backend_error(sentence: &str) -> bool {
    let after_names = sentence.rsplit_once(" refused for user '").map_or("", |(_, rest)| rest);
    after_names.contains("', backend ") && after_names.contains(" returned an error")
}

fn backend_error(text: &str) -> Failure {
    Failure::outage(text)
        .with_remedy("put a current token in the file of --amqp-url-file, or repair the broker's authorization backend")
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXPIRED: &str = "refused for user 'u', backend rabbit_auth_backend_oauth2 returned an error: \"Provided JWT";

    #[test]
    fn a_connection_that_time_may_let_in_is_an_outage() {
        for (code, text) in [
            (320, "CONNECTION_FORCED - broker forced connection closure with reason 'shutdown'"),
            (320, "CONNECTION_FORCED - token expired"),
            (506, "RESOURCE_ERROR - Stream coordinator unavailable for queue 'q' in vhost '/'"),
            (530, "NOT_ALLOWED - access to vhost 'v' refused for user 'u': connection limit (1) is reached"),
            (530, "NOT_ALLOWED - access to vhost 'v' refused: connection limit (1) is reached"),
            (530, "NOT_ALLOWED - connection refused: node connection limit (1) is reached"),
            (
                530,
                "NOT_ALLOWED - access to vhost 'v' refused for user 'u': connection limit cannot be queried, timeout",
            ),
            (530, "NOT_ALLOWED - number of channels opened on node 'n' has reached the maximum allowed limit of 1"),
            (530, &format!("NOT_ALLOWED - access to vhost 'v' {EXPIRED}")),
            (541, "INTERNAL_ERROR - access to vhost 'v' refused for user 'u': vhost 'v' is down"),
        ] {
            assert!(matches!(connection_closed(code, text), Failure::Outage(_)), "{text}");
        }
    }

    #[test]
    fn a_mistake_in_the_connection_gets_its_own_remedy_whatever_the_vhost_is_called() {
        for (code, text, remedy) in [
            (403, "ACCESS_REFUSED - ", "password"),
            (530, "NOT_ALLOWED - vhost rate-limits not found", "correct the vhost"),
            (530, "NOT_ALLOWED - 'u' doesn't have access to 'limit'", "set_permissions"),
            (530, "NOT_ALLOWED - negotiated frame_max = 4096 is lower than the minimum allowed value", "frame_max"),
            (530, "NOT_ALLOWED - number of channels opened (1) has reached the negotiated channel_max (1)", "channel_"),
        ] {
            let failure = connection_closed(code, text);
            assert!(!failure.is_transient() && failure.remedy().unwrap().contains(remedy), "{failure}");
        }
    }

    #[test]
    fn no_message_is_blamed_for_the_state_of_the_broker() {
        for (code, text) in [
            (403, format!("ACCESS_REFUSED - write access to exchange 'x' in vhost '/' {EXPIRED}").as_str()),
            (406, "PRECONDITION_FAILED - Server low on disk space"),
            (541, "INTERNAL_ERROR"),
        ] {
            assert!(matches!(channel_closed(code, text), Err(Failure::Outage(_))), "{text}");
        }
    }

    #[test]
    fn a_refusal_gets_the_remedy_for_its_cause() {
        for (code, sentence, remedy) in [
            (403, "access to exchange 'topic' in vhost '/' refused for user 'u'", "set_permissions"),
            (403, "access to topic 'k' in exchange 'x' in vhost '/' refused for user 'u'", "set_topic_permissions"),
            (403, &format!("write access to topic ' {EXPIRED}' in exchange 'x' refused for user 'u'"), "set_topic_"),
            (403, "cannot publish to internal exchange 'x' in vhost '/'", "internal"),
            (403, "Exchange 'x' in vhost '/' is internal", "internal"),
            (404, "no exchange 'x' in vhost '/'", "declare the exchange"),
            (406, "message size 9 is larger than configured max size 8", "size limit"),
            (406, "invalid expiration 'message size': no_integer", "correct it"),
        ] {
            let refusal = channel_closed(code, &format!("CODE - {sentence}")).unwrap();
            assert!(refusal.remedy().contains(remedy), "{refusal}");
        }
    }
}
