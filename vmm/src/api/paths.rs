//! The paths that the server and `perfvisor ctl` must agree on.

pub const EXEC: &str = "/vm/exec";
pub const PAUSE: &str = "/vm/pause";
pub const RESUME: &str = "/vm/resume";
pub const SNAPSHOT: &str = "/vm/snapshot";
