//! Fires schedules at their ticks. An overdue schedule fires once, and its later missed ticks are skipped.

use std::sync::Arc;

use tokio::sync::watch;

use super::{WeakEngine, retry_until_success};
use crate::{
    Clock, Error, Message, Result, Timestamp,
    engine::Engine,
    schedule::Schedule,
    store::{Document, Edit},
};

pub async fn run_scheduler(weak_engine: WeakEngine, mut revisions: watch::Receiver<u64>, clock: Clock) {
    let fire_schedules = |engine: Engine| async move { Ok((engine.fire_schedules().await?, engine.now())) };
    loop {
        revisions.mark_unchanged();
        let Some((next_tick, now)) = retry_until_success(&weak_engine, "scheduler", fire_schedules).await else {
            return;
        };
        tokio::select! {
            // It fails only when the engine has been dropped, which the next iteration detects.
            _ = revisions.changed() => {}
            () = clock.sleep_until_or_recheck(now, next_tick.unwrap_or(Timestamp::NEVER)), if next_tick.is_some() => {}
        }
    }
}

impl Engine {
    /// Fires the schedules that are due, and returns the earliest tick that it saw.
    pub(super) async fn fire_schedules(&self) -> Result<Option<Timestamp>> {
        let now = self.now();
        let mut earliest_tick = None;
        let mut firings = Vec::new();
        for document in self.list_documents(Schedule::KIND, None) {
            let Some(schedule) = document.parse_value::<Schedule>() else { continue };
            // Firing without a next tick would end the schedule, so it is left to a node with the `cron` feature.
            if !schedule.plan.timing.is_supported() {
                continue;
            }
            let Some(tick) = schedule.next_at else { continue };
            if earliest_tick.is_none_or(|earliest_tick| tick < earliest_tick) {
                earliest_tick = Some(tick);
            }
            if tick <= now {
                firings.push(self.fire_schedule(document, Schedule::clone(&schedule), tick, now));
            }
        }
        if !firings.is_empty() {
            futures_util::future::try_join_all(firings).await?;
            self.refresh_catalog().await?;
        }
        Ok(earliest_tick)
    }

    /// Pushes the message and advances the schedule in one conditional commit, so only one node fires each tick.
    async fn fire_schedule(
        &self,
        document: Arc<Document>,
        mut schedule: Schedule,
        tick: Timestamp,
        now: Timestamp,
    ) -> Result<()> {
        // `compute_next_tick` returns a tick after `now`, which skips any missed ticks between `tick` and `now`.
        // The timing was validated when it was set, so an error means that it has no further tick.
        schedule.next_at = schedule.plan.timing.compute_next_tick(tick, now).ok();
        schedule.last_at = Some(tick);
        let queue = self.require_queue(&document.key.app, &schedule.plan.queue);
        let push = queue.clone().and_then(|queue| {
            let message = Message::try_from(schedule.plan.message.clone())?;
            queue.prepare_push(message.header(Schedule::TICK_HEADER, tick))
        });
        // The schedule advances even if its message is invalid, so that it does not retry the same tick forever.
        let edits = vec![Edit::replace(&document, &schedule)];
        let results = match self.0.store.edit_catalog(edits, push.iter().cloned().collect()).await {
            // Another node has fired this tick.
            Err(Error::Conflict(_)) => return Ok(()),
            results => results?,
        };
        let mut push_results = Vec::new();
        if let Ok(queue) = queue {
            queue.core.collect_push_results(results.into_iter(), &mut push_results);
        }
        let validation_error = push.err();
        let store_error = push_results.pop().and_then(Result::err);
        if let Some(error) = validation_error.or(store_error) {
            tracing::warn!(app = document.key.app, schedule = schedule.name, %tick, %error, "scheduled push failed");
        }
        Ok(())
    }
}
