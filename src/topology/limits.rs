//! How much topology a broker takes. `docs/access.md` lists these figures.

pub const NAME_BYTES: usize = 255;
pub const VHOSTS: usize = 100_000;
pub const USERS: usize = 100_000;
pub const QUEUES: usize = 1_000_000;
pub const EXCHANGES: usize = 1_000_000;
pub const BINDINGS: usize = 5_000_000;
/// Of one class, in one vhost.
pub const POLICIES: usize = 10_000;
/// The encoded arguments of one queue, exchange or binding.
pub const ARGUMENT_BYTES: usize = 64 * 1024;
/// The encoded arguments of all queues, exchanges and bindings together.
pub const TOTAL_ARGUMENT_BYTES: usize = 512 * 1024 * 1024;
/// Earlier argument sets of a reconfigured queue that may still be declared.
pub const FORMER_ARGUMENTS: usize = 16;
pub const PATTERN_BYTES: usize = 64 * 1024;
/// Backtracking steps of one match. A match that needs more fails.
pub const PATTERN_STEPS: usize = 100_000;
/// Ten years, as in RabbitMQ: the longest TTL, expiry or retry pause.
pub const DURATION_MS: u64 = 315_360_000_000;
