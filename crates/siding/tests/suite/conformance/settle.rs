use std::time::Duration;

use siding::{Backoff, Error, Verdict};

use crate::support::*;

behaviours! {
    async fn settle_fails_with_stale_receipt(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push("invoice").await.unwrap();
        let first = reserve_one(&queue).await;
        assert!(queue.reserve().await.unwrap().is_none());
        context.clock.advance(LEASE);
        let second = reserve_one(&queue).await;

        assert_eq!(first.delete().await, Err(Error::LeaseLost));
        assert_eq!(first.defer(Duration::ZERO).await, Err(Error::LeaseLost));
        assert_eq!(first.extend(LEASE).await, Err(Error::LeaseLost));
        assert_eq!(first.reject("late").await, Err(Error::LeaseLost));
        assert_eq!(second.get_attempt(), 2);
        assert_eq!(get_counts(&queue).await, [0, 0, 1, 0]);
        assert_eq!(second.delete().await, Ok(()));
        assert!(matches!(second.delete().await, Err(Error::NoSuchMessage(_))));
    }

    async fn expired_receipt_is_valid_until_redelivery(context) {
        let queue = context.open_queue().await.unwrap();
        push_each(&queue, &["a", "b"]).await;
        let first = reserve_one(&queue).await;
        let second = reserve_one(&queue).await;
        context.advance(LEASE).await;
        assert_eq!(get_counts(&queue).await, [2, 0, 0, 0]);
        assert_eq!(queue.settle(&second.receipt(), Verdict::ExtendRunning(LEASE)).await, Err(Error::LeaseEnded));
        first.delete().await.unwrap();
        second.extend(LEASE).await.unwrap();
        assert_eq!(get_counts(&queue).await, [0, 0, 1, 0]);
        context.advance(LEASE).await;
        assert_eq!(reserve_one(&queue).await.get_attempt(), 2, "one delivery counts as at most one failure");
    }

    async fn delete_fails_with_expired_strict_receipt(context) {
        let queue = context.open_queue().with(|settings| settings.strict_receipts = true).await.unwrap();
        queue.push("a").await.unwrap();
        let delivery = reserve_one(&queue).await;
        context.clock.advance(LEASE);
        assert_eq!(delivery.delete().await, Err(Error::LeaseEnded));
    }

    async fn timed_lease_and_receipt_survive_restart(context) {
        let queue = context.open_queue().await.unwrap();
        push_each(&queue, &["settled", "expires"]).await;
        let receipt = reserve_one(&queue).await.receipt();
        reserve_one(&queue).await;
        context.restart().await;

        let queue = context.open_queue().await.unwrap();
        assert!(reserve_all_bodies(&queue).await.is_empty());
        queue.settle(&receipt, Verdict::Delete).await.unwrap();
        context.clock.advance(LEASE);
        assert_eq!(reserve_all_bodies(&queue).await, ["expires"]);
    }

    async fn settle_fails_with_foreign_or_malformed_receipt(context) {
        let queue = context.open_queue().await.unwrap();
        let other_queue = context.siding.queue("other").await.unwrap();
        queue.push("a").await.unwrap();
        let receipt = reserve_one(&queue).await.receipt();
        assert_eq!(other_queue.settle(&receipt, Verdict::Delete).await, Err(Error::InvalidReceipt));
        assert_eq!(queue.settle("nonsense", Verdict::Delete).await, Err(Error::InvalidReceipt));
    }

    async fn hide_shortens_lease_and_extend_does_not(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push("a").await.unwrap();
        let delivery = queue.reserve().lease(SECOND * 10).await.unwrap().unwrap();
        delivery.extend(SECOND * 60).await.unwrap();
        delivery.extend(SECOND).await.unwrap();
        context.clock.advance(SECOND * 50);
        assert!(reserve_all_bodies(&queue).await.is_empty());
        queue.settle(&delivery.receipt(), Verdict::Hide(Duration::ZERO)).await.unwrap();
        assert_eq!(reserve_all_bodies(&queue).await, ["a"]);
    }

    async fn defer_does_not_increment_failure_count(context) {
        let queue = context.open_queue().max_redeliveries(0).await.unwrap();
        queue.push("a").await.unwrap();
        for deliveries in 1..=3 {
            let delivery = reserve_one(&queue).await;
            assert_eq!(delivery.get_attempt(), 1);
            assert_eq!(delivery.delivery_state.deliveries, deliveries);
            delivery.defer(SECOND).await.unwrap();
            assert_eq!(get_counts(&queue).await, [0, 1, 0, 0]);
            context.clock.advance(SECOND);
        }
    }

    async fn fail_applies_backoff_and_stores_error(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push("a").await.unwrap();
        for (min_seconds, max_seconds) in [(4, 6), (16, 24)] {
            let delivery = reserve_one(&queue).await;
            delivery.fail("the printer\0 is on fire").await.unwrap();
            let delayed = queue.get(delivery.id).await.unwrap().unwrap();
            assert!(
                (SECOND * min_seconds..=SECOND * max_seconds)
                    .contains(&delayed.due_at.unwrap().duration_since(context.clock.now()))
            );
            assert_eq!(delayed.get_last_error(), Some("the printer  is on fire"));
            context.clock.advance(SECOND * max_seconds);
        }
    }

    async fn repeated_fail_of_one_delivery_counts_once(context) {
        let queue = context.open_queue().max_redeliveries(1).backoff(Backoff::constant(Duration::ZERO)).await.unwrap();
        queue.push("a").await.unwrap();
        let delivery = reserve_one(&queue).await;
        let build_failure = || (delivery.clone(), Verdict::Fail { error: "again".into(), delay: None });
        assert_eq!(
            queue.settle_all([build_failure(), build_failure(), build_failure()]).await.unwrap(),
            [Ok(()), Ok(()), Ok(())]
        );
        assert_eq!(reserve_one(&queue).await.get_attempt(), 2);
    }

    async fn settle_all_applies_mixed_verdicts_to_one_batch(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push_all((0..200).map(|index| index.to_string())).await.unwrap();
        let deliveries = queue.reserve_many(150).await.unwrap();
        let choose_verdict = |index: usize| match index % 5 {
            0 => Verdict::Delete,
            1 => Verdict::Defer(Duration::ZERO),
            2 => Verdict::Defer(SECOND),
            3 => Verdict::Extend(LEASE * 2),
            _ => Verdict::Reject("no".into()),
        };
        let results = queue
            .settle_all(deliveries.into_iter().enumerate().map(|(index, delivery)| (delivery, choose_verdict(index))))
            .await
            .unwrap();
        assert!(results.iter().all(Result::is_ok));
        context.restart().await;

        let queue = context.open_queue().await.unwrap();
        assert_eq!(get_counts(&queue).await, [80, 30, 30, 30]);
        context.advance(LEASE).await;
        let expected = (0..200).filter(|index| *index >= 150 || [1, 2].contains(&(index % 5)));
        assert_eq!(reserve_all_bodies(&queue).await, expected.map(|index| index.to_string()).collect::<Vec<_>>());
    }
}
