use futures_util::future::try_join_all;
use serde_json::Value;
use siding::internal::EngineAccess;
use siding_core::store::{Edit, QueueRecord};

use crate::support::*;

/// Changes the stored document of the queue `jobs`, as a newer node might.
async fn edit_queue_document(context: &TestContext, change: impl FnOnce(&mut Value)) {
    let engine = context.host.get_engine().unwrap();
    let document = engine.list_documents(QueueRecord::KIND, None).remove(0);
    let mut value = document.value.clone();
    change(&mut value);
    engine.get_store().edit_catalog(vec![Edit::put(document.key.clone(), &value)], Vec::new()).await.unwrap();
    engine.refresh_catalog().await.unwrap();
}

behaviours! {
    async fn sweep_never_combines_old_and_new_settings(context) {
        const MESSAGE_COUNT: u64 = 5000;
        let queue = context.open_queue().await.unwrap();
        queue.push_all((0..MESSAGE_COUNT).map(|index| index.to_string())).await.unwrap();
        context.advance(SECOND * 2).await;

        // An edit made directly in the store leaves the engine's catalog cache stale, as an edit by another node does.
        let engine = context.host.get_engine().unwrap();
        let document = engine.list_documents(QueueRecord::KIND, None).remove(0);
        let mut record = QueueRecord::clone(&document.parse_value().unwrap());
        record.settings.retention = Some(SECOND);
        record.settings.dead_letter_dropped = true;
        let committed = engine.get_store().edit_catalog(vec![Edit::replace(&document, &record)], Vec::new());
        engine.run_due_maintenance().await.unwrap();
        committed.await.unwrap();
        engine.run_due_maintenance().await.unwrap();
        assert_eq!(get_counts(&queue).await, [0, 0, 0, MESSAGE_COUNT]);
    }

    async fn settings_update_keeps_unknown_stored_fields(context) {
        context.open_queue().rate(10, SECOND).await.unwrap();
        edit_queue_document(&context, |value| {
            value["future_field"] = 1.into();
            value["settings"]["future_setting"] = 2.into();
            value["settings"]["rate"]["future_burst"] = 3.into();
            value["settings"]["backoff"]["future_jitter"] = 4.into();
        })
        .await;
        context.restart().await;

        let queue = context.open_queue().rate(20, SECOND).await.unwrap();
        assert_eq!(queue.fetch_settings().await.unwrap().rate.unwrap().deliveries, 20);
        let value = &context.host.get_engine().unwrap().list_documents(QueueRecord::KIND, None)[0].value;
        let paths = [
            "/future_field",
            "/settings/future_setting",
            "/settings/rate/future_burst",
            "/settings/backoff/future_jitter",
        ];
        assert_eq!(paths.map(|path| value.pointer(path).and_then(Value::as_u64)), [1, 2, 3, 4].map(Some));
    }

    async fn concurrent_updates_of_one_queue_all_succeed(context) {
        const UPDATE_COUNT: u32 = 200;
        context.open_queue().max_redeliveries(0).await.unwrap();
        let queue = context.host.get_engine().unwrap().get_queue("default", "jobs").unwrap();
        let increment = || {
            queue.update_settings(|settings| settings.max_redeliveries = settings.max_redeliveries.map(|max| max + 1))
        };
        try_join_all((0..UPDATE_COUNT).map(|_| increment())).await.unwrap();
        assert_eq!(queue.fetch_settings().await.unwrap().max_redeliveries, Some(UPDATE_COUNT));
    }
}
