//! The settings that a window works under.

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Policy {
    /// Retry the message until it is taken; nothing passes it
    Wait,
    /// Set it aside with the later messages of its aggregate; other aggregates flow
    HoldAggregate,
    /// Set only that message aside
    HoldMessage,
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub policy: Policy,
    pub max_messages: usize,
    pub max_bytes: usize,
    pub to_stream: bool,
}
