use std::time::Duration;

use futures_util::future::{join, join_all};
use siding::{Error, Message};

use crate::support::*;

const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

/// Awaits `future` after a short delay, in which concurrent reserves start waiting.
async fn await_after_delay<T>(future: impl IntoFuture<Output = T>) -> T {
    tokio::time::sleep(Duration::from_millis(50)).await;
    future.await
}

behaviours! {
    async fn waiting_reserve_returns_after_push_defer_delay_lease_expiry_or_resume(context) {
        let queue = context.open_queue().await.unwrap();
        let reserve_during = async |trigger: &dyn Fn() -> futures_util::future::LocalBoxFuture<'static, ()>| {
            let pending_reserve = queue.reserve().wait(LONG_TIMEOUT).into_future();
            let delayed_trigger = await_after_delay(trigger());
            let (reserve_result, ()) = await_with_timeout(join(pending_reserve, delayed_trigger)).await;
            let delivery = reserve_result.unwrap();
            delivery.expect("the reserve returned no message after the trigger")
        };
        // Builds a closure that runs `$action` with clones of the `$captured` variables.
        macro_rules! trigger {
            ($($captured:ident),* => $action:expr) => {
                &|| {
                    $(let $captured = $captured.clone();)*
                    Box::pin(async move { $action; })
                }
            };
        }
        let clock = &context.clock;
        let pushed = reserve_during(trigger!(queue => queue.push("a").await.unwrap())).await;
        let deferred = reserve_during(trigger!(pushed => pushed.defer(Duration::ZERO).await.unwrap())).await;
        deferred.defer(SECOND).await.unwrap();
        reserve_during(trigger!(clock => clock.advance(SECOND))).await;
        let expired = reserve_during(trigger!(clock => clock.advance(LEASE))).await;
        queue.pause().await.unwrap();
        expired.defer(Duration::ZERO).await.unwrap();
        let resumed = reserve_during(trigger!(queue => queue.resume().await.unwrap())).await;
        assert_eq!(resumed.delivery_state.deliveries, 5);
    }

    async fn batch_push_wakes_one_waiter_per_message(context) {
        let queue = context.open_queue().await.unwrap();
        let pending_reserves = join_all((0..20).map(|_| queue.reserve().wait(LONG_TIMEOUT).into_future()));
        let (deliveries, _) = await_with_timeout(join(
            pending_reserves,
            await_after_delay(queue.push_all((0..20).map(|index| index.to_string()))),
        ))
        .await;
        assert!(deliveries.iter().all(|delivery| matches!(delivery, Ok(Some(_)))));
    }

    async fn waiting_reserve_ends_on_timeout_or_queue_deletion(context) {
        let queue = context.open_queue().await.unwrap();
        assert!(await_with_timeout(queue.reserve().wait(Duration::from_millis(20))).await.unwrap().is_none());
        let (reserve_result, _) = await_with_timeout(join(
            queue.reserve().wait(LONG_TIMEOUT).into_future(),
            await_after_delay(queue.delete()),
        ))
        .await;
        assert!(matches!(reserve_result.err(), Some(Error::NoSuchQueue(_))));
        assert!(matches!(queue.push("a").await, Err(Error::NoSuchQueue(_))));
    }

    async fn cancelled_reserve_loses_no_message_and_counts_no_delivery(context) {
        let queue = context.host.queue("jobs").await.unwrap();
        queue.push("a").await.unwrap();
        for _ in 0..10 {
            if let Some(delivery) = futures_util::future::poll_immediate(queue.reserve().into_future()).await {
                let Some(delivery) = delivery.unwrap() else { continue };
                queue.settle(&delivery.receipt(), siding::Verdict::HandBack).await.unwrap();
            }
        }
        let delivery = await_with_timeout(queue.reserve().wait(LONG_TIMEOUT)).await.unwrap().unwrap();
        assert_eq!(delivery.delivery_state.deliveries, 1);
        assert_eq!(delivery.get_attempt(), 1);
    }

    async fn pause_survives_restart_and_allows_pushes(context) {
        context.open_queue().await.unwrap().pause().await.unwrap();
        context.restart().await;
        let queue = context.open_queue().await.unwrap();
        queue.push("a").await.unwrap();
        assert!(reserve_all_bodies(&queue).await.is_empty());
        queue.resume().await.unwrap();
        assert_eq!(reserve_all_bodies(&queue).await, ["a"]);
    }

    async fn reserve_respects_max_in_flight(context) {
        let queue = context.open_queue().max_in_flight(2).await.unwrap();
        push_each(&queue, &["a", "b", "c", "d"]).await;
        let leased = queue.reserve_many(10).await.unwrap();
        assert_eq!(leased.len(), 2);
        assert_eq!(reserve_all_bodies(&queue).await.len(), 0);
        let (next, _) = await_with_timeout(join(
            queue.reserve_many(10).wait(LONG_TIMEOUT).into_future(),
            await_after_delay(leased[0].delete()),
        ))
        .await;
        assert_eq!(get_bodies(&next.unwrap()), ["c"]);
    }

    async fn reserve_respects_max_in_flight_per_group(context) {
        let queue = context.open_queue().max_in_flight_per_group(2).await.unwrap();
        queue.push_all(["a1", "a2", "a3", "b1"].map(|body| Message::from(body).group(&body[..1]))).await.unwrap();
        let mut leased = queue.reserve_many(10).await.unwrap();
        leased.sort_by_key(|delivery| delivery.id);
        assert_eq!(get_bodies(&leased), ["a1", "a2", "b1"]);
        assert!(reserve_all_bodies(&queue).await.is_empty());
        leased[1].delete().await.unwrap();
        assert_eq!(reserve_all_bodies(&queue).await, ["a3"]);
    }

    async fn reserve_respects_rate_limit_in_every_window(context) {
        let queue = context.open_queue().rate(3, SECOND * 10).lease(LONG_TIMEOUT).await.unwrap();
        queue.push_all((0..9).map(|index| index.to_string())).await.unwrap();
        reserve_one(&queue).await;
        for (elapsed_seconds, expected_count) in [(6, 2), (3, 0), (1, 1), (5, 0)] {
            context.clock.advance(SECOND * elapsed_seconds);
            assert_eq!(reserve_all_bodies(&queue).await.len(), expected_count);
        }
        let advance_clock = async { context.clock.advance(SECOND) };
        let (next, ()) = await_with_timeout(join(
            queue.reserve_many(10).wait(LONG_TIMEOUT).into_future(),
            await_after_delay(advance_clock),
        ))
        .await;
        assert_eq!(get_bodies(&next.unwrap()), ["4", "5"]);
    }
}
