use siding::{Error, Header, Timing, schedule::Schedule};

use crate::support::*;

behaviours! {
    async fn schedule_fires_each_tick_once_and_coalesces_missed_ticks(context) {
        let started_at = context.clock.now();
        let every_minute = Timing::every(SECOND * 60);
        context.open_queue().await.unwrap().schedule("sweep", every_minute.clone(), "tick").await.unwrap();
        context.advance(SECOND * 59).await;
        context.restart().await;
        let queue = context.open_queue().await.unwrap();
        queue.schedule("sweep", every_minute, "tick").await.unwrap();
        for elapsed_seconds in [1, 0, 59, 1, 630, 29, 1] {
            context.advance(SECOND * elapsed_seconds).await;
        }
        let messages = queue.browse().await.unwrap().messages;
        let ticks: Vec<_> =
            messages.iter().map(|message| message.get_header(Schedule::TICK_HEADER).cloned().unwrap()).collect();
        assert_eq!(ticks, [1, 2, 3, 13].map(|minutes| Header::from(started_at + SECOND * 60 * minutes)));

        assert_eq!(queue.remove_schedule("sweep").await, Ok(true));
        context.advance(SECOND * 600).await;
        assert_eq!(get_counts(&queue).await[0], 4);
    }

    async fn cron_schedule_fires_in_its_time_zone_and_is_deleted_with_its_queue(context) {
        let queue = context.open_queue().await.unwrap();
        for invalid_timing in [
            Timing::cron("61 * * * *", "UTC"),
            Timing::cron("0 9 * * *", "Mars/Base"),
            Timing::cron("0 0 30 2 *", "UTC"),
        ] {
            assert!(matches!(queue.schedule("bad", invalid_timing, "x").await, Err(Error::Invalid(_))));
        }
        let schedule = queue.schedule("report", Timing::cron("0 9 * * *", "Europe/Paris"), "morning").await.unwrap();
        assert_eq!(schedule.next_at.unwrap().to_string(), "2030-01-01T08:00:00Z");
        context.clock.advance(SECOND * 8 * 3600);
        assert_eq!(await_with_timeout(queue.reserve().wait(LEASE)).await.unwrap().unwrap().text().unwrap(), "morning");

        queue.delete().await.unwrap();
        assert!(context.open_queue().await.unwrap().list_schedules().await.unwrap().is_empty());
    }
}
