#![cfg_attr(fuzzing, no_main)]

leveret_fuzz::main!(configuration);
