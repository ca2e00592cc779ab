//! One immutable file of a source, and the checks of its bytes.
