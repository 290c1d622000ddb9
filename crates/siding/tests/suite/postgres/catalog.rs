//! A catalog edit that one node has confirmed is visible on every node.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use siding::Siding;
use siding::internal::{EngineAccess, QueueHandleAccess};
use siding_core::{
    routing::{Binding, Destination},
    store::{DocumentKey, Edit},
};

use super::build_pgbouncer_url;
use crate::support::*;

/// Creates a queue, changes a setting or adds a binding, in rotation, and reads it from the other node's cache.
async fn assert_edits_are_visible_immediately(url: &str, edit_count: u64) {
    let writer = Siding::open(url).await.unwrap();
    let reader = Siding::open(url).await.unwrap();
    let writer_engine = writer.get_engine().unwrap();
    let reader_engine = reader.get_engine().unwrap();
    let queue = writer.queue("jobs").await.unwrap();
    let queue_id = queue.get_handle().unwrap().get_id();
    for index in 0..edit_count {
        let name = format!("name-{index}");
        let is_visible = match index % 3 {
            0 => {
                writer.queue(&name).await.unwrap();
                reader_engine.ensure_catalog_current().await.unwrap();
                reader_engine.get_queue("default", &name).is_some()
            }
            1 => {
                queue.update_settings(|settings| settings.max_messages = Some(index)).await.unwrap();
                reader_engine.ensure_catalog_current().await.unwrap();
                reader_engine.get_queue("default", "jobs").unwrap().get_record().settings.max_messages == Some(index)
            }
            _ => {
                let binding = Binding {
                    source: "amq.direct".into(),
                    destination: Destination::Queue(queue_id),
                    key: name.clone(),
                    arguments: Default::default(),
                };
                let edit = Edit::put(DocumentKey::new(Binding::KIND, "default", &name), &binding);
                writer_engine.edit_catalog(|| Ok::<_, siding::Error>((vec![edit.clone()], ()))).await.unwrap();
                reader_engine.ensure_catalog_current().await.unwrap();
                reader_engine.list_bindings_from("default", "amq.direct").iter().any(|binding| binding.key == name)
            }
        };
        assert!(is_visible, "edit {index} is not visible on the other node");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn confirmed_edit_is_visible_on_other_node() {
    assert_edits_are_visible_immediately(&create_postgres_url(), 200).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PgBouncer"]
async fn confirmed_edit_is_visible_on_other_node_through_pgbouncer() {
    assert_edits_are_visible_immediately(&build_pgbouncer_url(), 30).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn frozen_node_delays_edits_once_and_refreshes_when_resumed() {
    let url = create_postgres_url();
    let writer = Siding::open(&url).await.unwrap();
    let (frozen_sender, frozen_receiver) = tokio::sync::oneshot::channel();
    let (resume_sender, resume_receiver) = std::sync::mpsc::channel::<()>();
    let frozen_node = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let reader = Siding::open(&url).await.unwrap();
            let engine = reader.get_engine().unwrap();
            wait_until(async || engine.get_store().is_catalog_cache_valid()).await;
            frozen_sender.send(()).unwrap();
            // Blocks the runtime until the sender is dropped.
            resume_receiver.recv().unwrap_err();
            engine.ensure_catalog_current().await.unwrap();
            (0..25).all(|index| engine.get_queue("default", &index.to_string()).is_some())
        })
    });
    frozen_receiver.await.unwrap();

    let started_at = Instant::now();
    join_all((0..20).map(async |index| writer.queue(&index.to_string()).await.unwrap())).await;
    for index in 20..25 {
        writer.queue(&index.to_string()).await.unwrap();
    }
    let elapsed = started_at.elapsed();
    drop(resume_sender);
    assert!(frozen_node.join().unwrap(), "the resumed node used a stale cache");
    assert!(elapsed < Duration::from_secs(4), "25 edits took {elapsed:?}, and should share one lease expiry");
}
