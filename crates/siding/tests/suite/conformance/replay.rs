use std::collections::HashSet;

use siding::internal::EngineAccess;
use siding::{Error, Filter, Limit, Message, Outcome, Queue, Quota, Selection, Verdict};

use crate::support::*;

async fn reject_all(queue: &Queue, error: &str) {
    let deliveries = queue.reserve_many(10_000).await.unwrap();
    let verdicts = deliveries.into_iter().map(|delivery| (delivery, Verdict::Reject(error.to_owned().into())));
    for result in queue.settle_all(verdicts).await.unwrap() {
        result.unwrap();
    }
}

behaviours! {
    async fn replay_excludes_messages_that_are_dead_lettered_after_it_starts(context) {
        const MESSAGE_COUNT: usize = 4500;
        let queue = context.open_queue().await.unwrap();
        queue.push_all((0..MESSAGE_COUNT).map(|index| index.to_string())).await.unwrap();
        reject_all(&queue, "timeout").await;
        // Trailing dead letters that do not match the filter must not move the scan past its upper bound.
        queue.push_all(["other"; 100]).await.unwrap();
        reject_all(&queue, "other error").await;

        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        let reject_again = move |body: String| {
            sender.send(body).unwrap();
            async { Outcome::Reject("timeout".into()) }
        };
        let worker = queue.worker(reject_again).concurrency(2000).start();
        let timeouts = Selection::Matching(Filter::default().error("timeout"));
        assert_eq!(queue.dead_letters().replay_selected(timeouts).await, Ok(MESSAGE_COUNT as u64));
        await_with_timeout(queue.drain()).await.unwrap();
        worker.shutdown(LEASE).await;

        let bodies: Vec<_> = std::iter::from_fn(|| receiver.try_recv().ok()).collect();
        assert_eq!(bodies.len(), MESSAGE_COUNT);
        assert_eq!(bodies.iter().collect::<HashSet<_>>().len(), MESSAGE_COUNT);
    }

    async fn replay_respects_limits_count_in_flight(context) {
        let queue = context
            .open_queue()
            .max_messages(1)
            .with(|settings| settings.limits_count_in_flight = false)
            .await
            .unwrap();
        queue.push("dead").await.unwrap();
        reject_all(&queue, "error").await;
        queue.push("in flight").await.unwrap();
        reserve_one(&queue).await;
        assert_eq!(queue.dead_letters().replay_all().await, Ok(1));
    }

    async fn edited_replay_checks_the_new_size_against_max_bytes(context) {
        let queue = context.open_queue().with(|settings| settings.max_bytes = Some(100)).await.unwrap();
        queue.push("small").await.unwrap();
        reject_all(&queue, "error").await;
        let id = queue.dead_letters().list().await.unwrap().messages[0].id;
        let handle = context.host.get_engine().unwrap().get_queue("default", "jobs").unwrap();
        assert_eq!(handle.replay_with_body(id, vec![0; 101].into()).await, Err(Error::Full(Limit::Bytes)));
        assert_eq!(handle.replay_with_body(id, vec![0; 100].into()).await, Ok(()));
    }

    async fn edited_replay_checks_its_growth_against_the_quota(context) {
        let quota = Quota { name: "shop".into(), max_bytes: Some(100), max_memory_bytes: None };
        let queue =
            context.host.queue("jobs").with(move |settings| settings.quota = Some(quota.clone())).await.unwrap();
        queue.push(vec![0; 60]).await.unwrap();
        reject_all(&queue, "error").await;
        let id = queue.dead_letters().list().await.unwrap().messages[0].id;
        let handle = context.host.get_engine().unwrap().get_queue("default", "jobs").unwrap();
        assert_eq!(handle.replay_with_body(id, vec![0; 101].into()).await, Err(Error::Full(Limit::Quota)));
        assert_eq!(handle.replay_with_body(id, vec![0; 100].into()).await, Ok(()));
    }

    async fn dead_letter_of_transient_message_survives_restart(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push(Message::new("transient").transient()).await.unwrap();
        reject_all(&queue, "error").await;
        context.restart().await;
        assert_eq!(get_counts(&context.open_queue().await.unwrap()).await, [0, 0, 0, 1]);
    }
}
