use std::time::Duration;

use siding::internal::QueueHandleAccess;
use siding::{Error, Message, Overflow, Verdict};
use siding_core::engine::Reserve;

use crate::support::*;

/// Builds one message per body, whose group is the body's first character.
fn build_grouped_messages(bodies: &[&str]) -> Vec<Message> {
    bodies.iter().map(|body| Message::from(*body).group(&body[..1])).collect()
}

/// Builds one message per number, in the group `number % 7`.
fn build_numbered_messages(numbers: std::ops::Range<u32>) -> impl Iterator<Item = Message> {
    numbers.map(|number| Message::from(number.to_string()).group((number % 7).to_string()))
}

/// Asserts that exactly the messages `0..count` are dead-lettered, in order within each group.
async fn assert_oldest_are_dead_lettered(context: &TestContext, queue: &siding::Queue, count: u64) {
    wait_until(async || get_counts(queue).await[3] == count).await;
    let dead_bodies = reserve_all_bodies(&context.host.queue("jobs.dead").await.unwrap()).await;
    let mut dead_numbers: Vec<u64> = dead_bodies.iter().map(|text| text.parse().unwrap()).collect();
    let mut expected: Vec<_> = (0..count).collect();
    // The dead-letter queue delivers groups round-robin, so only the order within each group is guaranteed.
    dead_numbers.sort_by_key(|number| number % 7);
    expected.sort_by_key(|number| number % 7);
    assert_eq!(dead_numbers, expected);
}

behaviours! {
    async fn reserve_orders_by_priority_then_fifo(context) {
        let queue = context.open_queue().await.unwrap();
        for (body, priority) in [("low 1", 0), ("high 1", 255), ("middle", 9), ("low 2", 0), ("high 2", 255)] {
            queue.push(Message::from(body).priority(priority)).await.unwrap();
        }
        context.restart().await;
        assert_eq!(
            reserve_all_bodies(&context.open_queue().await.unwrap()).await,
            ["high 1", "high 2", "middle", "low 1", "low 2"]
        );
    }

    async fn mixed_batch_keeps_order_within_each_priority_and_group(context) {
        let queue = context.open_queue().await.unwrap();
        let build_message =
            |index: u16| Message::from(index.to_string()).priority((index % 3) as u8).group((index % 5).to_string());
        queue.push_all((0..1500).map(build_message)).await.unwrap();
        let mut reserved: Vec<u16> = Vec::new();
        for batch_size in [5, 400, 200, 1, 1000] {
            reserved.extend(
                get_bodies(&queue.reserve_many(batch_size).await.unwrap())
                    .iter()
                    .map(|text| text.parse::<u16>().unwrap()),
            );
        }
        assert!(reserved.len() == 1500 && reserved.is_sorted_by_key(|index| std::cmp::Reverse(index % 3)));
        for group in 0..5 {
            assert_eq!(
                reserved[..405].iter().filter(|index| *index % 5 == group).count(),
                81,
                "group {group} must get an equal share"
            );
        }
        assert!((0..15).all(|remainder| reserved.iter().filter(|index| *index % 15 == remainder).is_sorted()));
    }

    async fn higher_priority_does_not_reset_round_robin_of_lower_priority(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push_all(build_grouped_messages(&["a", "a", "a", "b", "b", "b", "c", "c", "c"])).await.unwrap();
        let mut reserved = Vec::new();
        for urgent in [Message::new("!"), Message::new("!").group("b"), Message::new("!")] {
            queue.push(urgent.priority(5)).await.unwrap();
            reserved.extend(get_bodies(&queue.reserve_many(2).await.unwrap()));
        }
        reserved.sort();
        assert_eq!(reserved, ["!", "!", "!", "a", "b", "c"]);
    }

    async fn groups_at_in_flight_limit_do_not_block_lower_priority(context) {
        let queue = context.open_queue().max_in_flight_per_group(2).await.unwrap();
        queue
            .push_all(build_grouped_messages(&["a1", "a2", "a3", "b1"]).into_iter().map(|message| message.priority(5)))
            .await
            .unwrap();
        queue.push_all(build_grouped_messages(&["b2", "b3", "c1"])).await.unwrap();
        push_each(&queue, &["-1", "-2", "-3"]).await;
        let mut reserved = get_bodies(&queue.reserve_many(20).await.unwrap());
        reserved.sort();
        assert_eq!(reserved, ["-1", "-2", "-3", "a1", "a2", "b1", "b2", "c1"]);
    }

    async fn released_message_keeps_its_position(context) {
        let queue = context.open_queue().await.unwrap();
        push_each(&queue, &["a", "b", "c", "d"]).await;
        let _expiring = reserve_one(&queue).await;
        let second = reserve_one(&queue).await;
        let third = reserve_one(&queue).await;
        third.defer(Duration::ZERO).await.unwrap();
        second.defer(SECOND).await.unwrap();
        context.clock.advance(LEASE);
        assert_eq!(reserve_all_bodies(&queue).await, ["a", "b", "c", "d"]);
    }

    async fn ordered_group_has_one_message_in_flight_and_blocks_no_other_group(context) {
        let queue = context.open_queue().ordered().await.unwrap();
        queue.push_all(build_grouped_messages(&["a1", "a2", "b1", "b2"])).await.unwrap();
        queue.push(Message::from("a3").group("a").priority(9)).await.unwrap();
        let heads = queue.reserve_many(10).await.unwrap();
        assert_eq!(get_bodies(&heads), ["a1", "b1"]);

        heads[0].fail("wait").await.unwrap();
        heads[1].delete().await.unwrap();
        context.restart().await;
        let queue = context.open_queue().await.unwrap();
        assert_eq!(reserve_all_bodies(&queue).await, ["b2"]);
        context.clock.advance(SECOND * 6);
        for expected in ["a1", "a2", "a3"] {
            let delivery = reserve_one(&queue).await;
            assert_eq!(delivery.text().unwrap(), expected);
            assert_eq!(reserve_all_bodies(&queue).await.len(), 0);
            delivery.reject("next").await.unwrap();
        }
    }

    async fn ordered_queue_treats_ungrouped_messages_as_one_group(context) {
        let queue = context.open_queue().ordered().await.unwrap();
        let pushed = queue.push_all(["1", "2", "3"]).await.unwrap();
        assert_eq!(reserve_all_bodies(&queue).await, ["1"]);
        queue.cancel(pushed[1].clone().unwrap().id).await.unwrap();
        context.clock.advance(LEASE);
        reserve_one(&queue).await.delete().await.unwrap();
        assert_eq!(reserve_all_bodies(&queue).await, ["3"]);
    }

    async fn batch_by_group_stops_at_first_message_in_flight(context) {
        let queue = context.host.queue("jobs").ordered().await.unwrap();
        queue.push_all(build_grouped_messages(&["a1", "b1", "a2", "a3", "a4"])).await.unwrap();
        let handle = queue.get_handle().unwrap();
        let reserve_batch = async |max_count| {
            handle
                .reserve_messages(Reserve { batch_by_group: true, ..Reserve::with_timed_lease(max_count) })
                .await
                .unwrap()
        };
        let first = reserve_batch(3).await;
        assert_eq!(get_bodies(&first.messages), ["a1", "a2", "a3"]);
        assert_eq!(get_bodies(&reserve_batch(10).await.messages), ["b1"]);

        let receipts: Vec<_> = first.iter_receipts().collect();
        handle.settle_messages([0, 2].map(|index| (receipts[index], Verdict::Defer(Duration::ZERO)))).await.unwrap();
        let redelivered = reserve_batch(10).await;
        assert_eq!(get_bodies(&redelivered.messages), ["a1"]);
        handle.settle_messages(redelivered.iter_receipts().map(|receipt| (receipt, Verdict::Delete))).await.unwrap();
        assert!(reserve_batch(10).await.messages.is_empty());
        handle.settle_message(receipts[1], Verdict::Delete).await.unwrap();
        assert_eq!(get_bodies(&reserve_batch(10).await.messages), ["a3", "a4"]);
    }

    async fn batch_by_group_collects_each_group_from_interleaved_push(context) {
        let queue = context.host.queue("jobs").ordered().await.unwrap();
        queue.push_all(build_grouped_messages(&["a1", "b1", "c1", "d1", "c2", "a2", "e1", "c3"])).await.unwrap();
        let handle = queue.get_handle().unwrap();
        let reserve_batch = async |max_count| {
            handle
                .reserve_messages(Reserve { batch_by_group: true, ..Reserve::with_timed_lease(max_count) })
                .await
                .unwrap()
        };
        assert_eq!(get_bodies(&reserve_batch(5).await.messages), ["a1", "a2", "b1", "c1", "c2"]);
        assert_eq!(get_bodies(&reserve_batch(5).await.messages), ["d1", "e1"]);
    }

    async fn new_group_head_keeps_its_position_among_other_groups(context) {
        let queue = context.host.queue("jobs").ordered().await.unwrap();
        queue.push_all(build_grouped_messages(&["a1"])).await.unwrap();
        let first = reserve_one(&queue).await;
        queue.push_all(build_grouped_messages(&["b1", "c1", "a2", "d1"])).await.unwrap();
        assert_eq!(reserve_one(&queue).await.text().unwrap(), "b1");
        first.delete().await.unwrap();
        assert_eq!(reserve_all_bodies(&queue).await, ["c1", "a2", "d1"]);
    }

    async fn group_delivers_again_after_reject_cancel_or_purge(context) {
        let queue = context.host.queue("jobs").ordered().await.unwrap();
        let pushed = queue.push_all(build_grouped_messages(&["a1", "b1", "c1", "d1"])).await.unwrap();
        reserve_one(&queue).await.reject("no").await.unwrap();
        queue.cancel(pushed[2].clone().unwrap().id).await.unwrap();
        queue.purge().await.unwrap();
        queue.push_all(build_grouped_messages(&["a2", "b2", "c2", "d2"])).await.unwrap();
        assert_eq!(reserve_all_bodies(&queue).await, ["a2", "b2", "c2", "d2"]);
    }

    async fn reserve_finds_unblocked_group_behind_large_blocked_group(context) {
        let queue = context.host.queue("jobs").ordered().await.unwrap();
        queue.push_all(build_grouped_messages(&[vec!["a"; 3500], vec!["b"]].concat())).await.unwrap();
        assert_eq!([reserve_all_bodies(&queue).await, reserve_all_bodies(&queue).await].concat(), ["a", "b"]);
    }

    async fn drop_oldest_removes_exactly_the_oldest_messages_of_ordered_queue(context) {
        let queue = context.host.queue("jobs").ordered().max_messages(400).with(|settings| {
            settings.overflow = Overflow::DropOldest;
            settings.dead_letter_dropped = true;
        });
        let queue = queue.await.unwrap();
        queue.push_all(build_numbered_messages(0..400)).await.unwrap();
        reserve_one(&queue).await.defer(Duration::ZERO).await.unwrap();
        queue.push_all(build_numbered_messages(400..630)).await.unwrap();
        assert_oldest_are_dead_lettered(&context, &queue, 230).await;
    }

    async fn ordered_queue_expires_messages_in_order(context) {
        let queue = context.host.queue("jobs").ordered().with(|settings| settings.dead_letter_dropped = true);
        let queue = queue.await.unwrap();
        queue.push_all(build_numbered_messages(0..400).map(|message| message.expire_after(LEASE))).await.unwrap();
        reserve_one(&queue).await.defer(Duration::ZERO).await.unwrap();
        context.clock.advance(LEASE);
        assert_oldest_are_dead_lettered(&context, &queue, 400).await;
    }

    async fn changing_ordered_setting_fails_unless_queue_is_empty(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push("a").await.unwrap();
        assert!(matches!(context.open_queue().ordered().await, Err(Error::Invalid(_))));
        queue.purge().await.unwrap();
        context.open_queue().ordered().await.unwrap();
        push_each(&queue, &["b", "c"]).await;
        assert_eq!(reserve_all_bodies(&queue).await, ["b"]);
    }

    async fn unordered_queue_delivers_groups_round_robin(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push_all((0..500).map(|index| Message::from(format!("a{index}")).group("a"))).await.unwrap();
        queue.push_all(build_grouped_messages(&["b0", "b1", "c0"])).await.unwrap();
        queue.push("-0").await.unwrap();
        let mut reserved = Vec::new();
        for _ in 0..8 {
            reserved.push(reserve_one(&queue).await.text().unwrap().to_owned());
        }
        reserved[..4].sort();
        reserved[4..].sort();
        assert_eq!(reserved, ["-0", "a0", "b0", "c0", "a1", "a2", "a3", "b1"]);
    }
}
