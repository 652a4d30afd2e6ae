//! URLs, certificates and files as people really write them.
