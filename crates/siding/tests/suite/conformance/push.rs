use siding::{Bytes, Error, Header, Headers, Limit, Message, Overflow, Quota, Timestamp};

use crate::support::*;

behaviours! {
    async fn push_refuses_headers_that_exceed_an_amqp_frame(context) {
        let queue = context.open_queue().await.unwrap();
        let build_message = |header_bytes: usize| Message::new("body").header("large", "x".repeat(header_bytes));
        queue.push(build_message(100_000)).await.unwrap();
        let error = queue.push(build_message(200_000)).await.unwrap_err();
        assert!(error.to_string().contains("headers are 200013 bytes; the limit is 122880"), "{error}");
        assert_eq!(get_counts(&queue).await, [1, 0, 0, 0]);
    }

    async fn message_is_unchanged_after_restart(context) {
        let table = Headers::from([("inner".to_owned(), Header::List(vec![Header::Null, 0.1.into(), "\0".into()]))]);
        let message = Message::new(Bytes::from_iter(0..=255))
            .priority(200)
            .group("tenant")
            .dedupe("key")
            .header("flag", true)
            .header("count", i64::MIN)
            .header("whole float", 2.0)
            .header("raw", vec![0u8, 255])
            .header("price", Header::Decimal("1.50".into()))
            .header("at", Timestamp::from_micros(1_700_000_000_000_001))
            .header("table", table);
        let pushed = context.open_queue().await.unwrap().push(message.clone()).await.unwrap();
        context.restart().await;

        let delivery = reserve_one(&context.open_queue().await.unwrap()).await;
        assert_eq!(*delivery.content, message.content);
        assert_eq!(delivery.id, pushed.id);
        assert_eq!(delivery.priority, 200);
        assert_eq!(delivery.enqueued_at, context.clock.now());
    }

    async fn batch_preserves_empty_small_and_large_bodies(context) {
        let queue = context.open_queue().await.unwrap();
        let bodies = [Vec::new(), vec![7; 3 << 20], vec![1], vec![9; 40_000], Vec::new()];
        queue.push_all(bodies.clone()).await.unwrap();
        let deliveries = queue.reserve_many(10).await.unwrap();
        assert!(deliveries.iter().map(|delivery| delivery.body()).eq(&bodies));
    }

    async fn push_all_fails_only_the_invalid_messages(context) {
        let queue = context.open_queue().with(|settings| settings.max_message_bytes = 4).await.unwrap();
        let messages =
            [Message::new("one"), Message::new("too long"), Message::new("x").group("a\0b"), Message::new("two")];
        let results = queue.push_all(messages).await.unwrap();
        assert_eq!(results[1], Err(Error::TooLarge { size: 8, limit: 4 }));
        assert!(matches!(results[2], Err(Error::Invalid(_))));
        assert_eq!(reserve_all_bodies(&queue).await, ["one", "two"]);
    }

    async fn delay_survives_restart(context) {
        let queue = context.open_queue().with(|settings| settings.delay = SECOND * 3).await.unwrap();
        queue.push(Message::new("after").delay(SECOND * 10)).await.unwrap();
        queue.push(Message::new("at").deliver_at(context.clock.now() + SECOND * 5)).await.unwrap();
        queue.push("by default").await.unwrap();
        context.restart().await;

        let queue = context.open_queue().await.unwrap();
        assert_eq!(get_counts(&queue).await, [0, 3, 0, 0]);
        for (elapsed_seconds, expected) in
            [(2, vec![]), (1, vec!["by default"]), (2, vec!["at"]), (4, vec![]), (1, vec!["after"])]
        {
            context.clock.advance(SECOND * elapsed_seconds);
            assert_eq!(reserve_all_bodies(&queue).await, expected);
        }
    }

    async fn expiry_and_retention_delete_only_messages_not_in_flight(context) {
        let queue = context.open_queue().await.unwrap();
        push_each(&queue, &["leased", "kept"]).await;
        let leased = reserve_one(&queue).await;
        queue.push(Message::new("expiring").expire_after(SECOND * 5)).await.unwrap();
        queue.push(Message::new("delayed").delay(SECOND * 100)).await.unwrap();
        // The retention is set last, because it would refuse the push of the delayed message.
        queue.update_settings(|settings| settings.retention = Some(SECOND * 20)).await.unwrap();
        context.advance(SECOND * 5).await;
        assert_eq!(get_counts(&queue).await, [1, 1, 1, 0]);
        context.advance(SECOND * 15).await;
        assert_eq!(get_counts(&queue).await, [0, 0, 1, 0]);

        leased.defer(std::time::Duration::ZERO).await.unwrap();
        assert!(reserve_all_bodies(&queue).await.is_empty());
        assert_eq!(get_counts(&queue).await, [0; 4]);
    }

    async fn retention_deletes_leased_message_with_expire_in_flight(context) {
        let queue =
            context.open_queue().retention(SECOND).with(|settings| settings.expire_in_flight = true).await.unwrap();
        queue.push("x").await.unwrap();
        let leased = reserve_one(&queue).await;
        context.advance(SECOND).await;
        assert!(matches!(leased.delete().await, Err(Error::NoSuchMessage(_))));
    }

    async fn reserve_skips_large_backlog_of_expired_messages(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push_all((0..5000).map(|_| Message::new("stale").expire_after(SECOND))).await.unwrap();
        queue.push("fresh").await.unwrap();
        context.clock.advance(SECOND);
        assert_eq!(reserve_one(&queue).await.text().unwrap(), "fresh");
    }

    async fn dedupe_key_survives_delete_and_restart_until_window_ends(context) {
        let queue = context.open_queue().await.unwrap();
        let results = queue.push_all([Message::new("a").dedupe("k"), Message::new("b").dedupe("k")]).await.unwrap();
        let first = results[0].clone().unwrap();
        let second = results[1].clone().unwrap();
        assert!(!first.duplicate);
        assert!(second.duplicate);
        assert_eq!(second.id, first.id);
        reserve_one(&queue).await.delete().await.unwrap();
        context.advance(SECOND * 299).await;
        context.restart().await;

        let queue = context.open_queue().await.unwrap();
        assert_eq!(queue.push(Message::new("c").dedupe("k")).await.map(|pushed| pushed.id), Ok(first.id));
        context.advance(SECOND).await;
        assert!(!queue.push(Message::new("d").dedupe("k")).await.unwrap().duplicate);
        assert_eq!(reserve_all_bodies(&queue).await, ["d"]);
    }

    async fn dedupe_per_group_scopes_keys_to_their_group(context) {
        let queue = context.open_queue().with(|settings| settings.dedupe_per_group = true).await.unwrap();
        for (group, key, expected_duplicate) in
            [("a", "bc", false), ("ab", "c", false), ("b", "bc", false), ("a", "bc", true)]
        {
            assert_eq!(
                queue.push(Message::new("x").group(group).dedupe(key)).await.unwrap().duplicate,
                expected_duplicate
            );
        }
    }

    async fn unique_key_deduplicates_while_message_is_ready_or_in_flight(context) {
        let build_unique_message = || Message::new("sync").unique("user-7");
        let first = context.open_queue().await.unwrap().push(build_unique_message()).await.unwrap();
        context.restart().await;
        let queue = context.open_queue().await.unwrap();
        context.advance(SECOND * 3600).await;
        let running = reserve_one(&queue).await;
        let repeated = queue.push(build_unique_message()).await.unwrap();
        assert!(repeated.duplicate);
        assert_eq!(repeated.id, first.id);
        running.reject("no").await.unwrap();
        assert!(!queue.push(build_unique_message()).await.unwrap().duplicate);
        queue.purge().await.unwrap();
        assert!(!queue.push(build_unique_message()).await.unwrap().duplicate);
    }

    async fn unique_keys_of_one_batch_are_released_individually(context) {
        let queue = context.open_queue().await.unwrap();
        let push_batch = async || {
            let results =
                queue.push_all(["a", "b", "c", "d", "e"].map(|key| Message::new(key).unique(key))).await.unwrap();
            results.into_iter().map(Result::unwrap).collect::<Vec<_>>()
        };
        let first_pushes = push_batch().await;
        let leased = queue.reserve_many(3).await.unwrap();
        leased[0].defer(SECOND).await.unwrap();
        leased[1].delete().await.unwrap();
        queue.cancel(first_pushes[4].id).await.unwrap();
        let is_duplicate: Vec<_> = push_batch()
            .await
            .into_iter()
            .zip(&first_pushes)
            .map(|(repeated, first)| repeated.id == first.id)
            .collect();
        assert_eq!(is_duplicate, [true, false, true, true, false]);
    }

    async fn batch_keeps_first_message_with_each_dedupe_key(context) {
        let queue = context.open_queue().await.unwrap();
        let build_message = |body, key, priority| Message::from(body).dedupe(key).priority(priority);
        queue
            .push_all([build_message("other", "j", 0), build_message("first", "k", 1), build_message("second", "k", 0)])
            .await
            .unwrap();
        assert_eq!(reserve_all_bodies(&queue).await, ["first", "other"]);
    }

    async fn zero_dedupe_window_disables_deduplication(context) {
        let queue = context.open_queue().dedupe_window(std::time::Duration::ZERO).await.unwrap();
        queue.push_all(["a", "b"].map(|body| Message::new(body).dedupe("k"))).await.unwrap();
        assert_eq!(reserve_all_bodies(&queue).await, ["a", "b"]);
    }

    async fn full_queue_refuses_pushes_and_allows_reserves(context) {
        let queue = context.open_queue().max_messages(2).max_bytes(10).await.unwrap();
        let results = queue.push_all(["12345678", "123", "12", "1"]).await.unwrap();
        assert!(matches!(results[..], [Ok(_), Err(Error::Full(_)), Ok(_), Err(Error::Full(Limit::Messages))]));
        let leased = reserve_one(&queue).await;
        assert_eq!(queue.push("1").await, Err(Error::Full(Limit::Messages)));
        leased.delete().await.unwrap();
        assert_eq!(queue.push("123456789").await, Err(Error::Full(Limit::Bytes)));
        queue.push("12345678").await.unwrap();
    }

    async fn refused_push_does_not_store_its_dedupe_key(context) {
        let queue = context.open_queue().max_messages(1).await.unwrap();
        queue.push(Message::new("a").dedupe("a")).await.unwrap();
        assert!(queue.push(Message::new("a").dedupe("a")).await.unwrap().duplicate);
        let results = queue.push_all(vec![Message::new("b").dedupe("b"); 2]).await.unwrap();
        assert_eq!(results, [Err(Error::Full(Limit::Messages)), Err(Error::Full(Limit::Messages))]);
        reserve_one(&queue).await.delete().await.unwrap();
        assert!(!queue.push(Message::new("b").dedupe("b")).await.unwrap().duplicate);
    }

    async fn drop_oldest_dead_letters_oldest_ready_messages(context) {
        let queue = context.open_queue().max_messages(2).with(|settings| {
            settings.overflow = Overflow::DropOldest;
            settings.limits_count_in_flight = false;
            settings.dead_letter_dropped = true;
        });
        let queue = queue.await.unwrap();
        queue.push("leased").await.unwrap();
        reserve_one(&queue).await;
        push_each(&queue, &["a", "b", "c", "d"]).await;
        assert_eq!(reserve_all_bodies(&queue).await, ["c", "d"]);
        wait_until(async || get_counts(&queue).await[3] == 2).await;
        assert_eq!(get_bodies(&queue.dead_letters().list().await.unwrap().messages), ["a", "b"]);
    }

    async fn quota_includes_dead_letters_and_other_queues(context) {
        let quota = Quota { name: "tenant".into(), max_bytes: Some(10), max_memory_bytes: None };
        let open_with_quota = async |name| {
            let quota = quota.clone();
            context.host.queue(name).with(move |settings| settings.quota = Some(quota.clone())).await.unwrap()
        };
        let first_queue = open_with_quota("one").await;
        let second_queue = open_with_quota("other").await;
        first_queue.push("123456").await.unwrap();
        reserve_one(&first_queue).await.reject("no").await.unwrap();
        assert_eq!(second_queue.push("12345").await, Err(Error::Full(Limit::Quota)));
        second_queue.push("1234").await.unwrap();
        first_queue.dead_letters().discard_all().await.unwrap();
        second_queue.push("123456").await.unwrap();
    }

    async fn concurrent_pushes_are_all_stored_with_distinct_ids(context) {
        let queue = context.open_queue().await.unwrap();
        let pushes = (0..300).map(|index| queue.push(format!("{index:03}")));
        let ids: std::collections::HashSet<_> =
            futures_util::future::join_all(pushes).await.into_iter().map(|pushed| pushed.unwrap().id).collect();
        let mut bodies = reserve_all_bodies(&queue).await;
        bodies.sort();
        assert_eq!(ids.len(), 300);
        assert_eq!(bodies, (0..300).map(|index| format!("{index:03}")).collect::<Vec<_>>());
    }
}
