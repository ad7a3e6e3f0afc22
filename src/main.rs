use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: leveret::shard::Allocator = leveret::shard::Allocator;

fn main() -> ExitCode {
    leveret::cli::main()
}
