//! Templates, and each column role by each common type.
