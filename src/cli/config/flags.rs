//! The flags of `leveret serve`, each with its variable.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Args, value_parser};
use tracing::level_filters::LevelFilter;

use super::values::{self, Parsed};
use super::{LogFormat, keys};

#[derive(Args, Default)]
pub struct Flags {
    /// A file in the format of rabbitmq.conf. Of several, the later ones win
    #[arg(long, env = "LEVERET_CONFIG", value_name = "FILE", value_delimiter = ',')]
    pub config: Vec<PathBuf>,
    /// Where AMQP clients connect: addresses with commas between them, or `none` [default: 127.0.0.1:5672]
    #[arg(long, env = "LEVERET_AMQP_LISTEN", value_name = "ADDR", value_parser = addresses)]
    pub amqp_listen: Vec<Addresses>,
    /// The same over TLS, with the configuration's ssl_options
    #[arg(long, env = "LEVERET_AMQPS_LISTEN", value_name = "ADDR", value_parser = addresses)]
    pub amqps_listen: Vec<Addresses>,
    /// Where the HTTP API is [default: 127.0.0.1:15672]
    #[arg(long, env = "LEVERET_HTTP_LISTEN", value_name = "ADDR", value_parser = addresses)]
    pub http_listen: Vec<Addresses>,
    /// The same over TLS, with the configuration's management.ssl
    #[arg(long, env = "LEVERET_HTTPS_LISTEN", value_name = "ADDR", value_parser = addresses)]
    pub https_listen: Vec<Addresses>,
    /// Where Prometheus may scrape without a login
    #[arg(long, env = "LEVERET_PROMETHEUS_LISTEN", value_name = "ADDR", value_parser = addresses)]
    pub prometheus_listen: Vec<Addresses>,
    /// How many threads carry messages [default: one for each CPU]
    #[arg(long, env = "LEVERET_SHARDS", value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub shards: Option<u16>,
    /// RabbitMQ definitions to import before listening: a JSON file, or a folder of them
    #[arg(long, env = "LEVERET_DEFINITIONS", value_name = "PATH")]
    pub definitions: Option<PathBuf>,
    /// Leave out the definitions' shovels and federation, instead of refusing to start
    #[arg(long, env = "LEVERET_SKIP_UNSUPPORTED", value_parser = BoolishValueParser::new())]
    pub skip_unsupported: bool,
    /// debug, info, warning, error or none [default: info]
    #[arg(long, env = "LEVERET_LOG_LEVEL", value_name = "LEVEL", value_parser = keys::log_level)]
    pub log_level: Option<LevelFilter>,
    /// How log lines are written [default: text]
    #[arg(long, env = "LEVERET_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
    /// Print the settings that would be used, and start nothing
    #[arg(long, env = "LEVERET_PRINT_CONFIG", value_parser = BoolishValueParser::new())]
    pub print_config: bool,
}

#[derive(Clone)]
pub struct Addresses(pub Vec<SocketAddr>);

fn addresses(text: &str) -> Parsed<Addresses> {
    let listed = text.split(',').map(str::trim).filter(|&address| address != "none");
    listed.map(values::address).collect::<Parsed<_>>().map(Addresses)
}
