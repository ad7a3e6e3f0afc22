//! How much topology a broker takes. `docs/limits.md` lists these figures.

pub const NAME_BYTES: usize = 255;
pub const VHOSTS: usize = 100_000;
pub const USERS: usize = 100_000;
pub const QUEUES: usize = 1_000_000;
pub const EXCHANGES: usize = 1_000_000;
pub const BINDINGS: usize = 5_000_000;
/// Of one class, in one vhost.
pub const POLICIES: usize = 10_000;
/// The weights of all policies together.
pub const TOTAL_POLICY_BYTES: usize = 512 * 1024 * 1024;
/// What a policy weighs besides its pattern and its definition.
pub const POLICY_OVERHEAD_BYTES: usize = 512;
/// The encoded arguments of one queue, exchange or binding, or the definition of a policy.
pub const ARGUMENT_BYTES: usize = 64 * 1024;
/// The encoded arguments of all queues, exchanges and bindings together.
pub const TOTAL_ARGUMENT_BYTES: usize = 512 * 1024 * 1024;
/// Earlier argument sets of a reconfigured queue that may still be declared.
pub const FORMER_ARGUMENTS: usize = 16;
pub const PATTERN_BYTES: usize = 64 * 1024;
/// Character classes in one pattern. Each may stand for hundreds of Unicode ranges.
pub const PATTERN_CLASSES: usize = 512;
/// The automata of one pattern together.
pub const PATTERN_COMPILED_BYTES: usize = 8 * 1024 * 1024;
/// The program of a pattern that backtracks.
pub const PATTERN_INSTRUCTIONS: usize = 4096;
/// A match that backtracks more than this is a slow one.
pub const QUICK_PATTERN_STEPS: usize = 2000;
/// When the new policies of one change are tried on a vhost's names.
pub const SLOW_MATCHES: usize = 500;
/// When a vhost's policies are tried on one new name.
pub const SLOW_MATCHES_OF_A_NAME: usize = 4;
/// Of one publish, as `Routes` counts it.
pub const ROUTING_EFFORT: usize = 1 << 19;
pub const PARAMETERS: usize = 1000;
/// The values of all global parameters together.
pub const TOTAL_PARAMETER_BYTES: usize = 16 * 1024 * 1024;
/// Backtracking steps of one match. A match that needs more fails.
pub const PATTERN_STEPS: usize = 100_000;
/// Ten years, as in RabbitMQ: the longest TTL, expiry or retry pause.
pub const DURATION_MS: u64 = 315_360_000_000;
