//! Telling the broker's outages from an operator's mistakes.
