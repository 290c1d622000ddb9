use siding::internal::EngineAccess;
use siding::{Error, Message, MessageState};
use siding_core::store::{DocumentKey, Edit, Lifetime};

use crate::support::*;

behaviours! {
    async fn browse_paginates_without_leasing(context) {
        let queue = context.open_queue().await.unwrap();
        let bodies: Vec<_> = (0..300).map(|index| format!("<{index}>")).collect();
        queue.push_all(&bodies).await.unwrap();
        queue.push(Message::new("later").delay(SECOND).header("note", 4242)).await.unwrap();
        reserve_one(&queue).await;

        let mut browsed_bodies = Vec::new();
        let mut after = None;
        loop {
            let page = queue.browse().state(MessageState::Ready).after(after).limit(70).await.unwrap();
            browsed_bodies.extend(get_bodies(&page.messages));
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        assert_eq!(browsed_bodies, bodies[1..]);
        assert_eq!(get_bodies(&queue.browse().state(MessageState::InFlight).await.unwrap().messages), ["<0>"]);
        assert_eq!(get_bodies(&queue.browse().containing("<299").await.unwrap().messages), ["<299>"]);
        assert_eq!(get_bodies(&queue.browse().containing("4242").await.unwrap().messages), ["later"]);
        assert_eq!(get_counts(&queue).await, [299, 1, 1, 0]);
    }

    async fn counts_report_bytes_and_age_of_oldest_ready_message(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push(Message::new("12345").delay(SECOND * 10)).await.unwrap();
        assert_eq!(queue.counts().await.unwrap().oldest_ready, None);
        context.clock.advance(SECOND * 12);
        queue.push("678").await.unwrap();
        let counts = queue.counts().await.unwrap();
        assert_eq!(counts.ready, 2);
        assert_eq!(counts.bytes, 8);
        assert_eq!(counts.oldest_ready, Some(SECOND * 2));
    }

    async fn cancel_fails_for_in_flight_missing_or_foreign_message(context) {
        let queue = context.open_queue().await.unwrap();
        let ids: Vec<_> = queue
            .push_all(["leased", "cancelled", "kept"])
            .await
            .unwrap()
            .into_iter()
            .map(|result| result.unwrap().id)
            .collect();
        reserve_one(&queue).await;
        assert_eq!(queue.cancel(ids[0]).await, Err(Error::InFlight));
        assert_eq!(queue.cancel(ids[1]).await, Ok(()));
        assert!(matches!(queue.cancel(ids[1]).await, Err(Error::NoSuchMessage(_))));
        assert!(matches!(
            context.siding.queue("other").await.unwrap().cancel(ids[2]).await,
            Err(Error::NoSuchMessage(_))
        ));
        assert_eq!(reserve_all_bodies(&queue).await, ["kept"]);
    }

    async fn purge_is_durable_and_only_purge_all_deletes_in_flight_messages(context) {
        let queue = context.open_queue().await.unwrap();
        queue.push_all((0..300).map(|index| index.to_string())).await.unwrap();
        queue.push(Message::new("later").delay(SECOND).dedupe("k")).await.unwrap();
        let receipt = reserve_one(&queue).await.receipt();
        reserve_one(&queue).await;
        assert_eq!(queue.purge().await, Ok(299));
        queue.push("new").await.unwrap();
        context.restart().await;

        let queue = context.open_queue().await.unwrap();
        assert_eq!(get_bodies(&queue.browse().await.unwrap().messages), ["0", "1", "new"]);
        queue.settle(&receipt, siding::Verdict::Delete).await.unwrap();
        assert!(!queue.push(Message::new("again").dedupe("k")).await.unwrap().duplicate);
        assert_eq!(queue.purge_all().await, Ok(3));
        context.restart().await;
        assert_eq!(get_counts(&context.open_queue().await.unwrap()).await, [0; 4]);
    }

    async fn recreated_queue_has_no_messages_or_keys_of_deleted_queue(context) {
        let queue = context.open_queue().await.unwrap();
        let first = queue.push(Message::new("a").dedupe("k")).await.unwrap();
        queue.delete().await.unwrap();
        let error = context.siding.get_default_app().find_queue("jobs").await.unwrap_err();
        assert!(matches!(error, Error::NoSuchQueue(_)));
        assert!(error.to_string().starts_with(r#"queue "jobs" does not exist in app ""#), "{error}");
        context.restart().await;

        let queue = context.open_queue().await.unwrap();
        let second = queue.push(Message::new("b").dedupe("k")).await.unwrap();
        assert!(!second.duplicate && second.id != first.id);
        assert_eq!(reserve_all_bodies(&queue).await, ["b"]);
    }

    async fn open_updates_only_the_specified_settings(context) {
        context.open_queue().max_redeliveries(2).lease(SECOND).await.unwrap();
        context.restart().await;
        let settings = context.open_queue().lease(SECOND * 9).await.unwrap().fetch_settings().await.unwrap();
        assert_eq!(settings.max_redeliveries, Some(2));
        assert_eq!(settings.lease, SECOND * 9);
        assert!(matches!(context.open_queue().max_in_flight(0).await, Err(Error::Invalid(_))));
    }

    async fn queues_are_isolated_by_app_and_exact_name(context) {
        let names = ["a/b c?#%", "é\0\"'; DROP", "A/B C?#%"];
        for (app, name) in names.iter().map(|name| ("shop", name)).chain([("blog", &names[0])]) {
            context.siding.get_app(app).queue(name).await.unwrap().push(format!("{app} {name}")).await.unwrap();
        }
        context.restart().await;
        let shop = context.siding.get_app("shop");
        for name in names {
            assert_eq!(reserve_all_bodies(&shop.find_queue(name).await.unwrap()).await, [format!("shop {name}")]);
        }
        assert_eq!(shop.list_queues().await.unwrap().len(), 6);
    }

    async fn catalog_edits_are_atomic_and_restart_deletes_process_documents(context) {
        let build_key = |name| DocumentKey::new("note", "app", name);
        let engine = context.host.get_engine().unwrap().clone();
        let apply_edits = async |edits| engine.get_store().edit_catalog(edits, Vec::new()).await.map(drop);
        apply_edits(vec![
            Edit::create(build_key("kept"), &1),
            Edit::create(build_key("ephemeral"), &2).with_lifetime(Lifetime::Process),
        ])
        .await
        .unwrap();
        assert!(matches!(
            apply_edits(vec![Edit::create(build_key("new"), &3), Edit::create(build_key("kept"), &4)]).await,
            Err(Error::Conflict(_))
        ));
        engine.refresh_catalog().await.unwrap();
        let document = engine.get_document(&build_key("kept")).unwrap();
        apply_edits(vec![Edit::replace(&document, &5)]).await.unwrap();
        assert!(matches!(apply_edits(vec![Edit::replace(&document, &6)]).await, Err(Error::Conflict(_))));
        wait_until(async || engine.get_document(&build_key("kept")).unwrap().value == 5).await;

        context.restart().await;
        let names: Vec<_> = context
            .host
            .get_engine()
            .unwrap()
            .list_documents("note", None)
            .iter()
            .map(|document| document.key.name.clone())
            .collect();
        assert_eq!(
            names,
            if matches!(context.kind, Kind::Memory | Kind::Remote) { vec!["ephemeral", "kept"] } else { vec!["kept"] }
        );
    }
}
