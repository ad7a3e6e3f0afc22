//! Addresses of pages and of calls.

use std::fmt;

use serde_json::Value;

use super::facts::Facts;
use super::form::Parameters;
use crate::topology::spell_exchange;

#[derive(Clone)]
pub struct Link {
    pub path: String,
    pub parameters: Parameters,
}

impl Link {
    pub fn to(path: impl AsRef<str>) -> Self {
        Self { path: path.as_ref().into(), parameters: Parameters::default() }
    }

    /// The page of a `queue` or an `exchange`.
    pub fn object(kind: impl AsRef<str>, vhost: impl AsRef<str>, name: impl AsRef<str>) -> Self {
        Self::to(&kind).with("vhost", vhost).with(kind, spell_exchange(name.as_ref()))
    }

    /// Where a form goes that calls a route such as `PUT /api/users/{user}`.
    pub fn call(route: impl AsRef<str>) -> Self {
        Self::to("call").with("route", route)
    }

    pub fn unbind(binding: &Value) -> Self {
        let call = Self::call("DELETE /api/bindings/{vhost}/e/{source}/{kind}/{destination}/{properties}");
        (["vhost", "source", "destination"]
            .into_iter()
            .fold(call, |call, name| call.with(name, binding.text(name))))
        .with("kind", if binding.is("destination_type", "queue") { "q" } else { "e" })
        .with("properties", binding.text("properties_key"))
    }

    pub fn with(self, name: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        Self { parameters: self.parameters.with(name.as_ref(), value.as_ref()), ..self }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let given = self.parameters.0.iter().filter(|pair| !pair.1.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        write!(out, "./{}{}{query}", self.path, if query.is_empty() { "" } else { "?" })
    }
}
