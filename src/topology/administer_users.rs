//! The changes that operators make to users and their permissions.

use std::sync::Arc;

use super::decide::{check_count, check_given_name, check_name};
use super::{Change, Pattern, Permission, Planner, TopicPermission, User, VhostId, limits};
use crate::amqp::Refusal;

impl Planner {
    pub fn put_user(&mut self, user: User) -> Result<(), Refusal> {
        check_given_name("a user's name", &user.name)?;
        match self.topology().user(&user.name) {
            Some(old) if **old == user => return Ok(()),
            Some(_) => {}
            None => check_count("users", self.topology().users().len(), limits::USERS)?,
        }
        self.push(Change::PutUser(Arc::new(user)));
        Ok(())
    }

    fn find_user(&self, name: &str) -> Result<Arc<str>, Refusal> {
        let user =
            self.topology().user(name).ok_or_else(|| Refusal::not_found(format!("no user '{name}'")))?;
        Ok(user.name.clone())
    }

    /// Deletes the user with all their permissions.
    pub fn delete_user(&mut self, name: &str) -> Result<(), Refusal> {
        let name = self.find_user(name)?;
        for vhost in self.topology().vhosts().map(|vhost| vhost.id).collect::<Vec<_>>() {
            self.delete_permission(vhost, &name);
            self.delete_topic_permissions(vhost, &name, None);
        }
        self.push(Change::DeleteUser(name));
        Ok(())
    }

    pub fn put_permission(
        &mut self,
        vhost: VhostId,
        user: &str,
        [configure, write, read]: [&str; 3],
    ) -> Result<(), Refusal> {
        let grant = Arc::new(Permission {
            user: self.find_user(user)?,
            vhost,
            configure: Pattern::permission(configure)?,
            write: Pattern::permission(write)?,
            read: Pattern::permission(read)?,
        });
        if self.topology().find_vhost(vhost)?.permission(user) != Some(&grant) {
            self.push(Change::PutPermission(grant));
        }
        Ok(())
    }

    /// Returns whether there was one.
    pub fn delete_permission(&mut self, vhost: VhostId, user: &str) -> bool {
        let found = self.topology().vhost_by_id(vhost).is_some_and(|vhost| vhost.permission(user).is_some());
        if found {
            self.push(Change::DeletePermission(vhost, user.into()));
        }
        found
    }

    pub fn put_topic_permission(
        &mut self,
        vhost: VhostId,
        user: &str,
        exchange: &str,
        [write, read]: [&str; 2],
    ) -> Result<(), Refusal> {
        check_name("an exchange's name", exchange)?;
        let vhost_name = &self.topology().find_vhost(vhost)?.name;
        let grant = TopicPermission {
            user: self.find_user(user)?,
            vhost,
            exchange: exchange.into(),
            write: Pattern::topic_permission(write, user, vhost_name)?,
            read: Pattern::topic_permission(read, user, vhost_name)?,
        };
        self.push(Change::PutTopicPermission(Arc::new(grant)));
        Ok(())
    }

    /// Deletes the user's permission for one exchange, or for all. Returns whether there was any.
    pub fn delete_topic_permissions(&mut self, vhost: VhostId, user: &str, exchange: Option<&str>) -> bool {
        let grants = self.topology().vhost_by_id(vhost).and_then(|vhost| vhost.topic_permissions.get(user));
        let changes: Vec<_> = (grants.into_iter().flat_map(|grants| grants.values()))
            .filter(|grant| exchange.is_none_or(|name| name == &*grant.exchange))
            .map(|grant| topic_revocation(grant))
            .collect();
        let found = !changes.is_empty();
        changes.into_iter().for_each(|change| self.push(change));
        found
    }
}

pub(super) fn topic_revocation(grant: &TopicPermission) -> Change {
    Change::DeleteTopicPermission {
        vhost: grant.vhost,
        user: grant.user.clone(),
        exchange: grant.exchange.clone(),
    }
}
