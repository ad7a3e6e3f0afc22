//! Opens the configured ports, and says where they are.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use super::Outcome;
use super::config::{ALL_INTERFACES, Config, Listen, Service};
use crate::shard::{self, TcpOptions, Tls};

pub struct Port {
    pub service: Service,
    /// With the real port, where port 0 was asked for.
    pub address: SocketAddr,
    pub tls: Option<Arc<Tls>>,
}

#[derive(Default)]
pub struct Listeners {
    pub ports: Vec<Port>,
    pub amqp: Vec<shard::Listener>,
    /// Each with its index among the ports.
    pub web: Vec<(usize, TcpListener)>,
}

/// Finds the usual faults, bad certificates and taken ports, before a first start is recorded on disk.
pub fn prepare(config: &Config) -> Outcome<Vec<Port>> {
    let prepare = |listen: &Listen| {
        let tls = listen.tls.clone().map(Tls::load).transpose()?;
        let port = Port { service: listen.service, address: listen.address, tls };
        match config.tcp.check_free(port.address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => Err(port.explain(&error).into()),
            _ => Ok(port),
        }
    };
    config.listeners.iter().map(prepare).collect()
}

impl Listeners {
    pub fn open(ports: Vec<Port>, shard_count: u16, options: &TcpOptions) -> Outcome<Self> {
        let mut listeners = Self::default();
        for mut port in ports {
            let mut bound = listeners.bind(&port, shard_count, options);
            let lacks_ipv6 = |error: &io::Error| error.raw_os_error() == Some(libc::EAFNOSUPPORT);
            if port.address.ip() == ALL_INTERFACES && bound.as_ref().is_err_and(lacks_ipv6) {
                port.address.set_ip(Ipv4Addr::UNSPECIFIED.into());
                bound = listeners.bind(&port, shard_count, options);
            }
            port.address = bound.map_err(|error| port.explain(&error))?;
            listeners.ports.push(port);
        }
        Ok(listeners)
    }

    fn bind(&mut self, port: &Port, shard_count: u16, options: &TcpOptions) -> io::Result<SocketAddr> {
        if port.service == Service::Amqp {
            let listener = shard::Listener::bind(port.address, port.tls.clone(), shard_count, options)?;
            Ok(self.amqp.push_mut(listener).address)
        } else {
            let listener = TcpOptions::default().listen(port.address)?;
            self.web.push_mut((self.ports.len(), listener)).1.local_addr()
        }
    }
}

impl Port {
    /// As in a URL and in the flags.
    fn scheme(&self) -> String {
        let plain = if self.service == Service::Amqp { "amqp" } else { "http" };
        format!("{plain}{}", if self.tls.is_some() { "s" } else { "" })
    }

    /// As RabbitMQ's HTTP API names it.
    pub fn protocol(&self) -> &'static str {
        match (self.service, self.tls.is_some()) {
            (Service::Amqp, false) => "amqp",
            (Service::Amqp, true) => "amqp/ssl",
            (Service::Http, false) => "http",
            (Service::Http, true) => "https",
            (Service::Prometheus, false) => "http/prometheus",
            (Service::Prometheus, true) => "https/prometheus",
        }
    }

    pub fn describe(&self, metrics_path: &str) -> String {
        let url = format!("{}://{}", self.scheme(), self.address);
        match self.service {
            Service::Amqp => format!("AMQP:       {url}"),
            Service::Http => format!("HTTP API:   {url}"),
            Service::Prometheus => format!("Prometheus: {url}{metrics_path} (needs no login)"),
        }
    }

    fn explain(&self, error: &io::Error) -> String {
        let setting = match (self.service, &self.tls) {
            (Service::Prometheus, None) => "--prometheus-listen".into(),
            (Service::Prometheus, Some(_)) => "prometheus.ssl.port".into(),
            _ => format!("--{}-listen", self.scheme()),
        };
        match error.kind() {
            ErrorKind::AddrInUse => {
                format!(
                    "{} is in use; stop what listens there, or choose another with {setting}",
                    self.address
                )
            }
            _ => format!("cannot listen on {}: {error}; choose another address with {setting}", self.address),
        }
    }
}
