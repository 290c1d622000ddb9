use std::time::Duration;

use siding::{Backoff, DeadLetterTarget, DeathReason, Error, Filter, Limit, Message, Selection};

use crate::support::*;

behaviours! {
    async fn message_is_dead_lettered_with_history_after_max_redeliveries(context) {
        let queue = context.open_queue().backoff(Backoff::constant(SECOND)).await.unwrap();
        let pushed = queue.push(Message::new("poison").header("from", "shop").priority(3)).await.unwrap();
        context.clock.advance(SECOND);
        for attempt in 1..=6 {
            reserve_one(&queue).await.fail(format!("error {attempt}")).await.unwrap();
            context.clock.advance(SECOND);
        }
        context.restart().await;

        let queue = context.open_queue().await.unwrap();
        assert_eq!(get_counts(&queue).await, [0, 0, 0, 1]);
        let dead_letter = queue.dead_letters().list().await.unwrap().messages.remove(0);
        assert_eq!(dead_letter.text().unwrap(), "poison");
        assert_eq!(dead_letter.get_header("from"), Some(&"shop".into()));
        assert_eq!(dead_letter.priority, 3);
        let death = dead_letter.death().unwrap();
        assert_eq!(&*death.queue, "jobs");
        assert_eq!(death.id, pushed.id);
        assert_eq!(death.reason, DeathReason::DeliveryLimit);
        assert_eq!(death.error.as_deref(), Some("error 6"));
        assert_eq!(death.deliveries, 6);
        let timestamps = (death.enqueued_at, death.first_delivered_at, death.died_at);
        assert_eq!(timestamps, (pushed.at, Some(pushed.at + SECOND), pushed.at + SECOND * 6));
        assert_eq!(queue.dead_letters().get(dead_letter.id).await.unwrap(), Some(dead_letter));
    }

    async fn lease_expiry_dead_letters_without_another_reserve(context) {
        let queue = context.open_queue().max_redeliveries(0).await.unwrap();
        queue.push("a").await.unwrap();
        reserve_one(&queue).await;
        let dead_letter_queue = context.siding.queue("jobs.dead").await.unwrap();
        context.clock.advance(LEASE);
        let dead_letter = await_with_timeout(dead_letter_queue.reserve().wait(LEASE)).await.unwrap().unwrap();
        assert_eq!(dead_letter.death().unwrap().reason, DeathReason::DeliveryLimit);
    }

    async fn defer_counts_as_failure_with_count_every_delivery(context) {
        let queue = context
            .open_queue()
            .max_redeliveries(1)
            .with(|settings| settings.count_every_delivery = true)
            .await
            .unwrap();
        queue.push("a").await.unwrap();
        for expected in [[1, 0, 0, 0], [0, 0, 0, 1]] {
            reserve_one(&queue).await.defer(Duration::ZERO).await.unwrap();
            assert_eq!(get_counts(&queue).await, expected);
        }
    }

    async fn dead_letter_is_exempt_from_expiry_dead_lettering_and_limits(context) {
        let queue = context.open_queue().await.unwrap();
        let dead_letter_queue = context.siding.queue("jobs.dead").max_messages(0).await.unwrap();
        queue.push(Message::new("a").expire_after(SECOND)).await.unwrap();
        reserve_one(&queue).await.reject("no").await.unwrap();
        for _ in 0..8 {
            context.advance(SECOND * 3600).await;
            reserve_one(&dead_letter_queue).await.reject("nowhere to go").await.unwrap();
        }
        assert_eq!(get_counts(&dead_letter_queue).await, [0, 1, 0, 0]);
    }

    async fn dead_lettering_is_retried_until_dead_letter_queue_exists(context) {
        let queue = context.open_queue().await.unwrap();
        context.siding.queue("jobs.dead").await.unwrap().delete().await.unwrap();
        queue.push("a").await.unwrap();
        reserve_one(&queue).await.reject("bad address").await.unwrap();
        context.advance(LEASE).await;
        context.restart().await;

        let queue = context.open_queue().await.unwrap();
        assert!(reserve_all_bodies(&queue).await.is_empty());
        let dead_letter_queue = context.siding.queue("jobs.dead").await.unwrap();
        context.clock.advance(LEASE);
        let dead_letter = await_with_timeout(dead_letter_queue.reserve().wait(LEASE)).await.unwrap().unwrap();
        assert_eq!(dead_letter.death().unwrap().reason, DeathReason::Rejected);
        assert_eq!(dead_letter.get_last_error(), Some("bad address"));
    }

    async fn reject_deletes_message_with_discard_target(context) {
        let queue =
            context.open_queue().with(|settings| settings.dead_letters = DeadLetterTarget::Discard).await.unwrap();
        queue.push("a").await.unwrap();
        reserve_one(&queue).await.reject("no").await.unwrap();
        assert_eq!(get_counts(&queue).await, [0; 4]);
    }

    async fn replay_and_discard_select_by_id_filter_or_all(context) {
        let queue = context.open_queue().await.unwrap();
        push_each(&queue, &["a", "b", "c", "d", "e", "f"]).await;
        for error in ["x", "x", "y", "x", "y", "x"] {
            reserve_one(&queue).await.reject(error).await.unwrap();
        }
        let dead_letters = queue.dead_letters();
        let listed = dead_letters.list().await.unwrap().messages;
        dead_letters.replay(listed[1].id).await.unwrap();
        assert!(matches!(dead_letters.replay(listed[1].id).await, Err(Error::NoSuchMessage(_))));
        dead_letters.discard(listed[0].id).await.unwrap();
        let error_y_selection = Selection::Matching(Filter::default().error("y"));
        assert_eq!(dead_letters.discard_selected(error_y_selection).await, Ok(2));
        assert_eq!(dead_letters.replay_all().await, Ok(2));

        let replayed = queue.reserve_many(10).await.unwrap();
        assert_eq!(get_bodies(&replayed), ["b", "d", "f"]);
        assert!(replayed.iter().all(|delivery| delivery.get_attempt() == 1 && delivery.death().is_none()));
        assert_eq!(get_counts(&queue).await[3], 0);
    }

    async fn shared_dead_letter_queue_is_filtered_by_source_queue(context) {
        let first_queue = context.siding.queue("one").dead_letters_to("shared_dlq").max_messages(2).await.unwrap();
        let second_queue = context.siding.queue("other").dead_letters_to("shared_dlq").await.unwrap();
        for queue in [&first_queue, &second_queue, &first_queue, &first_queue] {
            queue.push(queue.get_name()).await.unwrap();
            reserve_one(queue).await.reject("no").await.unwrap();
        }
        assert_eq!(
            first_queue.dead_letters().replay_all().await,
            Err(Error::Partial { count: 2, cause: Box::new(Error::Full(Limit::Messages)) })
        );
        assert_eq!(reserve_all_bodies(&first_queue).await, ["one", "one"]);
        assert_eq!(first_queue.dead_letters().discard_all().await, Ok(1));
        assert_eq!(get_bodies(&second_queue.dead_letters().list().await.unwrap().messages), ["other"]);
    }
}
