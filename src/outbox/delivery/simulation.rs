//! A seeded simulation of the state machine against a model broker, slot and store.
