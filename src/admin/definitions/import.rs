//! Reads definitions into the planner. It adds and updates, and never deletes.

use std::sync::Arc;

use axum::http::StatusCode;
use foldhash::HashSet;
use serde_json::Value;

use super::reach::{self, Imported, Product};
use crate::admin::api::{bindings, exchanges, parameters, permissions, policies, queues, users, vhosts};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::Fields;
use crate::routing::ExchangeKind;
use crate::topology::{DELAYED_KIND, Planner, Policy, PolicyClass, Request, VhostId};

const MAX_NOTICES: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    /// Puts the policies, queues, exchanges and bindings into this vhost, and reads nothing else.
    pub vhost: Option<String>,
    /// Gets all permissions in the vhosts that the import creates.
    pub importer: Option<String>,
    /// Leaves shovels, federation and the like out, with a notice, instead of failing.
    pub skip_unsupported: bool,
    /// Checks everything and changes nothing.
    pub dry_run: bool,
}

type Reader<'a> = fn(&mut Import<'a>, &Fields) -> ApiResult<()>;

struct Import<'a> {
    planner: &'a mut Planner,
    options: &'a ImportOptions,
    notices: Vec<String>,
    product: Product,
    policies: Vec<Imported>,
    policy_bytes: usize,
    /// The pairs of policies whose tie has had its notice.
    ties: HashSet<(VhostId, [Arc<str>; 2])>,
    /// Bindings to what was left out are left out too. The flag tells an exchange from a queue.
    skipped: HashSet<(VhostId, bool, String)>,
}

pub fn import(planner: &mut Planner, document: Fields, options: &ImportOptions) -> ApiResult<Vec<String>> {
    let keep = planner.pending().len();
    let mut import = Import {
        planner,
        options,
        notices: Vec::new(),
        product: Product::of(&document),
        policies: Vec::new(),
        policy_bytes: 0,
        ties: HashSet::default(),
        skipped: HashSet::default(),
    };
    let result = import.read(document).map(|()| import.notices);
    if result.is_err() || options.dry_run {
        planner.roll_back(keep);
    }
    result
}

impl<'a> Import<'a> {
    fn read(&mut self, mut document: Fields) -> ApiResult<()> {
        let mut section =
            |import: &mut Self, name, reader| import.section(name, document.0.remove(name), reader);
        match &self.options.vhost {
            Some(name) => _ = self.vhost_named(name)?,
            None => {
                section(self, "users", Self::user as Reader)?;
                section(self, "vhosts", Self::new_vhost)?;
                section(self, "permissions", Self::permission)?;
                section(self, "topic_permissions", Self::topic_permission)?;
                section(self, "global_parameters", Self::global_parameter)?;
            }
        }
        section(self, "parameters", Self::parameter)?;
        section(self, "policies", Self::user_policy)?;
        let (policies, notices) =
            reach::keep(std::mem::take(&mut self.policies), self.product, self.planner.topology());
        notices.into_iter().for_each(|notice| self.notice(notice));
        self.planner.put_policies(policies)?;
        section(self, "queues", Self::queue)?;
        section(self, "exchanges", Self::exchange)?;
        section(self, "bindings", Self::binding)
    }

    fn section(&mut self, name: &str, items: Option<Value>, reader: Reader<'a>) -> ApiResult<()> {
        let items = match items {
            None | Some(Value::Null) => return Ok(()),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(ApiError::bad_request(format!("'{name}' must be a list"))),
        };
        for (index, item) in items.into_iter().enumerate() {
            let fields = Fields::from_value(name, item)?;
            reader(self, &fields).map_err(|error| {
                let own = fields.get("name").map_or(String::new(), |own| format!(" ({own})"));
                let reason = format!("{name}[{index}]{own}: {}", error.reason);
                match error.status {
                    StatusCode::SERVICE_UNAVAILABLE => ApiError::unavailable(reason),
                    _ => ApiError::bad_request(reason),
                }
            })?;
        }
        Ok(())
    }

    fn notice(&mut self, text: String) {
        match self.notices.len() {
            ..MAX_NOTICES => self.notices.push(text),
            MAX_NOTICES => self.notices.push("further notices are left out".into()),
            _ => {}
        }
    }

    fn unsupported(&mut self, what: String) -> ApiResult<()> {
        if !self.options.skip_unsupported {
            let advice = "--skip-unsupported (skip_unsupported=true) imports the rest";
            return Err(ApiError::bad_request(format!("{what} is not supported; {advice}")));
        }
        self.notice(format!("skipped {what}, which is not supported"));
        Ok(())
    }

    fn vhost_named(&self, name: &str) -> ApiResult<VhostId> {
        self.planner.topology().vhost(name).map(|vhost| vhost.id).ok_or_else(|| {
            ApiError::bad_request(format!(
                "Please create virtual host \"{name}\" prior to importing definitions."
            ))
        })
    }

    fn vhost_of(&self, fields: &Fields) -> ApiResult<VhostId> {
        let advice = "it names no vhost; import the definitions of one vhost into a named vhost";
        let name = self.options.vhost.as_deref().or(fields.text("vhost")?);
        self.vhost_named(name.ok_or_else(|| ApiError::bad_request(advice))?)
    }

    fn user(&mut self, fields: &Fields) -> ApiResult<()> {
        let name = fields.required("name")?;
        if users::algorithm(fields).is_ok() {
            return users::store(self.planner, name, fields);
        }
        self.unsupported(format!("the {} password of user {name:?}", fields.required("hashing_algorithm")?))?;
        if self.planner.topology().user(name).is_some() {
            return Ok(());
        }
        let rest = fields.0.iter().filter(|(key, _)| matches!(key.as_str(), "tags" | "limits"));
        users::store(
            self.planner,
            name,
            &Fields(rest.map(|(key, value)| (key.clone(), value.clone())).collect()),
        )
    }

    fn new_vhost(&mut self, fields: &Fields) -> ApiResult<()> {
        vhosts::store(self.planner, fields.required("name")?, fields, self.options.importer.as_deref())
            .map(drop)
    }

    fn permission(&mut self, fields: &Fields) -> ApiResult<()> {
        let vhost = self.vhost_of(fields)?;
        permissions::store(self.planner, vhost, fields.required("user")?, fields)
    }

    fn topic_permission(&mut self, fields: &Fields) -> ApiResult<()> {
        let vhost = self.vhost_of(fields)?;
        permissions::store_topic(self.planner, vhost, fields.required("user")?, fields)
    }

    fn global_parameter(&mut self, fields: &Fields) -> ApiResult<()> {
        match fields.required("name")? {
            // These describe the broker that was exported.
            "internal_cluster_id" | "imported_definition_hash_value" => Ok(()),
            name => parameters::store_global(self.planner, name, fields),
        }
    }

    fn parameter(&mut self, fields: &Fields) -> ApiResult<()> {
        let (vhost, name) = (self.vhost_of(fields)?, fields.required("name")?);
        match fields.required("component")? {
            parameters::LIMITS => parameters::store_limits(self.planner, vhost, &fields.object("value")?),
            parameters::OPERATOR_POLICY => {
                self.policy(vhost, PolicyClass::Operator, name, &fields.object("value")?)
            }
            component => self.unsupported(format!("the {} {name:?}", component.escape_debug())),
        }
    }

    fn user_policy(&mut self, fields: &Fields) -> ApiResult<()> {
        self.policy(self.vhost_of(fields)?, PolicyClass::User, fields.required("name")?, fields)
    }

    fn policy(&mut self, vhost: VhostId, class: PolicyClass, name: &str, fields: &Fields) -> ApiResult<()> {
        let mut policy = policies::read(vhost, class, name, fields)?;
        let keys = Vec::from_iter(fields.object("definition")?.0.keys().cloned());
        // The planner would notice only once all their patterns had been compiled.
        self.policy_bytes += policy.weight();
        Policy::check_total_weight(self.policy_bytes)?;
        for key in &keys {
            if key.starts_with("ha-") {
                self.notice(format!("skipped {key:?} in policy {name:?}: queues are not mirrored"));
            } else if key.starts_with("federation-") {
                self.unsupported(format!("{key:?} in policy {name:?}"))?;
            } else {
                continue;
            }
            policy.definition.remove(key);
        }
        if keys.is_empty() || !policy.definition.is_empty() {
            policy.check()?;
        }
        self.policies.push(Imported { policy, keys });
        Ok(())
    }

    fn queue(&mut self, fields: &Fields) -> ApiResult<()> {
        let (vhost, name) = (self.vhost_of(fields)?, fields.required("name")?);
        if name.is_empty() || name.starts_with("amq.") {
            self.notice(format!("skipped the server-named queue {name:?}"));
            self.skipped.insert((vhost, false, name.into()));
            return Ok(());
        }
        let exists = self.planner.topology().queue(vhost, name).is_some();
        self.declare(&queues::declaration(vhost, name, fields)?, exists)?;
        if self.product != Product::Leveret {
            self.note_ties(vhost, name);
        }
        Ok(())
    }

    /// RabbitMQ does not say which of two policies of one priority wins.
    fn note_ties(&mut self, vhost: VhostId, name: &str) {
        let topology = self.planner.topology();
        let (Some(home), Some(queue)) = (topology.vhost_by_id(vhost), topology.queue(vhost, name)) else {
            return;
        };
        let held = [&queue.policies.user, &queue.policies.operator].into_iter().flatten();
        let ties = Vec::from_iter(held.filter_map(|policy| {
            Some([policy, home.policies.rival(policy, name, queue.kind)?].map(|policy| policy.name.clone()))
        }));
        for [winner, loser] in ties {
            if self.ties.insert((vhost, [winner.clone(), loser.clone()])) {
                self.notice(format!(
                    "policies {winner:?} and {loser:?} tie on queues such as {name:?}: {winner:?} wins here, and \
                     may not have in RabbitMQ"
                ));
            }
        }
    }

    fn exchange(&mut self, fields: &Fields) -> ApiResult<()> {
        let (vhost, name) = (self.vhost_of(fields)?, fields.required("name")?);
        let exists = self.planner.topology().exchange(vhost, name).is_some();
        let kind = fields.required("type")?;
        if name.is_empty() || name.starts_with("amq.") {
            return Ok(());
        }
        if kind != DELAYED_KIND && ExchangeKind::from_name(kind).is_none() {
            self.skipped.insert((vhost, true, name.into()));
            return self.unsupported(format!("the exchange {name:?} of type {kind:?}"));
        }
        self.declare(&exchanges::declaration(vhost, name, fields)?, exists)
    }

    /// As in RabbitMQ, what already exists is kept even if it differs, so that a changed file still boots.
    fn declare(&mut self, request: &Request, exists: bool) -> ApiResult<()> {
        match self.planner.plan(request) {
            Err(refusal) if exists => self.notice(format!("kept what exists: {:?}", refusal.text)),
            outcome => _ = outcome?,
        }
        Ok(())
    }

    fn binding(&mut self, fields: &Fields) -> ApiResult<()> {
        let (vhost, source, destination) =
            (self.vhost_of(fields)?, fields.required("source")?, fields.required("destination")?);
        let to_exchange = match fields.required("destination_type")? {
            "queue" => false,
            "exchange" => true,
            other => return Err(ApiError::bad_request(format!("'{other}' is not a type of destination"))),
        };
        let ends = [(vhost, true, source.to_owned()), (vhost, to_exchange, destination.to_owned())];
        if source.is_empty() || ends.iter().any(|end| self.skipped.contains(end)) {
            return Ok(());
        }
        if source.starts_with("amq.") && self.planner.topology().exchange(vhost, source).is_none() {
            return self.unsupported(format!("a binding to the exchange {source:?}"));
        }
        self.planner.plan(&Request::Bind(bindings::request(
            vhost,
            source,
            destination,
            to_exchange,
            fields,
        )?))?;
        Ok(())
    }
}
