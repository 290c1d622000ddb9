//! Creates, lists and removes schedules. The scheduler task fires them.

use super::{Engine, catalog::validate_name};
use crate::{
    Result,
    schedule::{Plan, Schedule},
    store::{DocumentKey, Edit},
};

impl Engine {
    /// Creates or replaces a schedule. One whose timing is unchanged keeps its next tick.
    pub async fn set_schedule(&self, app: &str, name: &str, plan: Plan) -> Result<Schedule> {
        validate_name("schedule", name)?;
        let key = DocumentKey::new(Schedule::KIND, app, name);
        self.edit_catalog(|| {
            let queue = self.require_queue(app, &plan.queue)?;
            queue.validate_push(&plan.message.clone().try_into()?)?;
            let document = self.get_document(&key);
            let old = document.as_ref().and_then(|document| document.parse_value::<Schedule>());
            let next_at = match old.as_ref().filter(|old| old.plan.timing == plan.timing) {
                Some(old) => old.next_at,
                None => Some(plan.timing.compute_next_tick(self.now(), self.now())?),
            };
            let last_at = old.as_ref().and_then(|old| old.last_at);
            let new = Schedule { name: name.to_owned(), plan: plan.clone(), next_at, last_at };
            if old.as_deref() == Some(&new) {
                return Ok((Vec::new(), new));
            }
            Ok((vec![Edit::upsert(key.clone(), document.as_deref(), &new)], new))
        })
        .await
    }

    /// Removes a schedule, and returns whether it existed.
    pub async fn remove_schedule(&self, app: &str, name: &str) -> Result<bool> {
        let key = DocumentKey::new(Schedule::KIND, app, name);
        self.edit_catalog(|| match self.get_document(&key) {
            Some(_) => Ok((vec![Edit::remove(key.clone())], true)),
            None => Ok((Vec::new(), false)),
        })
        .await
    }

    /// Lists the schedules of `app`, sorted by name.
    pub async fn list_schedules(&self, app: &str) -> Result<Vec<Schedule>> {
        self.refresh_catalog().await?;
        let documents = self.list_documents(Schedule::KIND, Some(app));
        Ok(documents.iter().filter_map(|document| document.parse_value::<Schedule>().as_deref().cloned()).collect())
    }
}
