//! Applies one seed's operations to a store and to the reference model, and compares the results.

use std::time::Duration;

use siding::internal::QueueHandleAccess;
use siding::{DeadLetterTarget, MessageState, Overflow, Queue, QueueSettings, StoredMessage, Verdict};
use siding_core::{
    Receipt,
    engine::{QueueHandle, Reserve},
};

use super::{
    coverage::Coverage,
    generator::Generator,
    reference::{QueueModel, ReserveSpec},
};
use crate::support::{Kind, TestContext};

/// Two queues, so that they can share a quota and each shows any effect of the other's operations.
const QUEUE_NAMES: [&str; 2] = ["first", "second"];
const STEP_COUNT: usize = 300;
/// Counts are compared after every step, and all stored messages after this many steps.
const CONTENT_CHECK_INTERVAL: usize = 20;
/// Settlements draw from this many of the most recent receipts.
const MAX_RETAINED_RECEIPTS: usize = 90;
const BROWSE_LIMIT: usize = 10_000;

/// The operations so far. It prints them if the test panics.
struct OperationLog {
    seed: u64,
    lines: Vec<String>,
}

impl Drop for OperationLog {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.lines.join("\n"));
            println!("Seed {0} failed after the operations above. SIDING_TEST_SEED={0} replays it.", self.seed);
        }
    }
}

/// A queue in the store, with its model.
struct TestedQueue {
    name: &'static str,
    queue: Queue,
    model: QueueModel,
    receipts: Vec<Receipt>,
}

pub struct Simulation {
    context: TestContext,
    queues: Vec<TestedQueue>,
    generator: Generator,
    log: OperationLog,
}

impl Simulation {
    pub async fn new(store_kind: Kind, seed: u64) -> Self {
        let mut log = OperationLog { seed, lines: Vec::new() };
        let mut generator = Generator::new(seed);
        let context = TestContext::new(store_kind).await;
        let quota = generator.draw_quota();
        let mut queues = Vec::new();
        for name in QUEUE_NAMES {
            // Created explicitly, so that dead letters are outside the quota.
            let dead_letter_name = format!("{name}.dead");
            let request = context.siding.queue(&dead_letter_name);
            request.with(|settings| *settings = QueueSettings::without_dead_letters()).await.unwrap();

            let mut settings = generator.draw_settings();
            settings.quota = quota.clone();
            settings.dead_letters = DeadLetterTarget::Queue { name: dead_letter_name };
            log.lines.push(format!("{name}: create with {settings:?}"));
            let model = QueueModel::new(settings.clone(), context.clock.now());
            let queue = context.siding.queue(name).with(move |stored| *stored = settings.clone()).await.unwrap();
            queues.push(TestedQueue { name, queue, model, receipts: Vec::new() });
        }
        Self { context, queues, generator, log }
    }

    /// Runs every step, and adds the rules that they exercised to `coverage`.
    pub async fn run_steps(mut self, coverage: &mut Coverage) {
        for step in 1..=STEP_COUNT {
            self.run_random_operation().await;
            self.context.advance(Duration::ZERO).await;
            for tested in &mut self.queues {
                tested.model.run_maintenance();
                tested.assert_counts().await;
                if step % CONTENT_CHECK_INTERVAL == 0 {
                    tested.assert_messages().await;
                }
            }
        }
        for tested in &self.queues {
            tested.assert_messages().await;
            tested.assert_dead_letters().await;
            coverage.add_counts(&tested.model.coverage);
        }
        self.context.siding.close().await.unwrap();
    }

    async fn run_random_operation(&mut self) {
        let index = self.generator.rng.usize(..self.queues.len());
        match self.generator.rng.u8(..200) {
            0..44 => self.push_messages(index).await,
            44..104 => self.reserve_messages(index).await,
            104..160 => self.settle_messages(index).await,
            160..168 => self.cancel_message(index).await,
            168..193 => self.advance_clock(),
            193..197 => self.purge_queue(index).await,
            197..199 => self.reserve_while_paused(index).await,
            _ => self.restart_store().await,
        }
    }

    async fn push_messages(&mut self, index: usize) {
        let specs = self.generator.draw_messages();
        let total_bytes: u64 = self.queues.iter().map(|tested| tested.model.count_bytes()).sum();
        let tested = &mut self.queues[index];
        let other_quota_bytes = total_bytes - tested.model.count_bytes();
        self.log.lines.push(format!("{}: push {specs:?}", tested.name));
        let results = tested.queue.push_all(specs.iter().map(|spec| spec.build_message())).await.unwrap();
        tested.model.check_push(specs, results, other_quota_bytes);
    }

    async fn reserve_messages(&mut self, index: usize) {
        let tested = &mut self.queues[index];
        let spec = ReserveSpec {
            max_messages: self.generator.draw_batch_size(80),
            lease: self.generator.draw_duration(1..50),
            batch_by_group: self.generator.draw_bool(35),
        };
        self.log.lines.push(format!("{}: reserve {spec:?}", tested.name));
        let mut request = Reserve::with_timed_lease(spec.max_messages);
        request.lease_duration = Some(spec.lease);
        request.batch_by_group = spec.batch_by_group;
        let reserved = tested.get_handle().reserve_messages(request).await.unwrap();
        let numbers: Vec<u32> = reserved.messages.iter().map(parse_message_number).collect();
        self.log.lines.push(format!("    delivered {numbers:?}"));

        let delivered_ids: Vec<_> = reserved.messages.iter().map(|message| message.id).collect();
        tested.model.check_reserve(spec, &delivered_ids);
        for message in &reserved.messages {
            tested.assert_message(message);
        }
        tested.receipts.extend(reserved.iter_receipts());
        let excess_count = tested.receipts.len().saturating_sub(MAX_RETAINED_RECEIPTS);
        tested.receipts.drain(..excess_count);
    }

    async fn reserve_while_paused(&mut self, index: usize) {
        self.set_paused(index, true).await;
        self.reserve_messages(index).await;
        self.set_paused(index, false).await;
    }

    async fn set_paused(&mut self, index: usize, is_paused: bool) {
        let tested = &mut self.queues[index];
        self.log.lines.push(format!("{}: set paused to {is_paused}", tested.name));
        tested.queue.update_settings(|settings| settings.paused = is_paused).await.unwrap();
        tested.model.settings.paused = is_paused;
    }

    /// Draws settlements for distinct messages: consecutive or scattered receipts, with one verdict or several.
    fn draw_settlements(&mut self, index: usize) -> Vec<(Receipt, Verdict)> {
        let generator = &mut self.generator;
        let tested = &mut self.queues[index];
        let mut batch_size = generator.draw_batch_size(70);
        let mut verdict = generator.draw_verdict();
        let mut varies_verdict = generator.draw_bool(50);
        // Dead-lettering commits separately from the rest of its batch, and the sweeper may drop messages in between.
        if tested.model.settings.overflow == Overflow::DropOldest {
            varies_verdict = false;
            let may_dead_letter_some = matches!(verdict, Verdict::Fail { .. } | Verdict::Defer(_));
            if may_dead_letter_some {
                batch_size = 1;
            }
        }
        let is_scattered = generator.draw_bool(50);
        let mut receipt_index = generator.rng.usize(..=tested.receipts.len().saturating_sub(1));
        let mut settlements: Vec<(Receipt, Verdict)> = Vec::new();
        while settlements.len() < batch_size && receipt_index < tested.receipts.len() {
            let receipt = tested.receipts[receipt_index];
            let is_repeat = settlements.iter().any(|(earlier, _)| earlier.id == receipt.id);
            if is_repeat || (is_scattered && generator.draw_bool(50)) {
                receipt_index += 1;
                continue;
            }
            // A retained receipt is used again later, when it may be stale.
            if generator.draw_bool(30) {
                receipt_index += 1;
            } else {
                tested.receipts.remove(receipt_index);
            }
            if varies_verdict {
                verdict = generator.draw_verdict();
            }
            settlements.push((receipt, verdict.clone()));
        }
        if is_scattered {
            generator.rng.shuffle(&mut settlements);
        }
        settlements
    }

    async fn settle_messages(&mut self, index: usize) {
        let settlements = self.draw_settlements(index);
        let tested = &mut self.queues[index];
        let descriptions: Vec<String> = settlements
            .iter()
            .map(|(receipt, verdict)| {
                let message = tested.model.messages.iter().find(|message| message.id == receipt.id);
                let label = message.map_or("removed".to_owned(), |message| format!("#{}", message.spec.number));
                format!("{label} delivery {} {verdict:?}", receipt.deliveries)
            })
            .collect();
        self.log.lines.push(format!("{}: settle [{}]", tested.name, descriptions.join(", ")));
        let results = tested.get_handle().settle_messages(settlements.clone()).await.unwrap();
        assert_eq!(results.len(), settlements.len(), "result count");
        for (position, (receipt, verdict)) in settlements.iter().enumerate() {
            let expected = tested.model.settle_message(*receipt, verdict);
            assert_eq!(results[position], expected, "result of {}", descriptions[position]);
        }
    }

    async fn cancel_message(&mut self, index: usize) {
        let tested = &mut self.queues[index];
        let Some(message) = self.generator.rng.choice(&tested.model.messages) else { return };
        let id = message.id;
        self.log.lines.push(format!("{}: cancel #{}", tested.name, message.spec.number));
        let result = tested.queue.cancel(id).await.map_err(|error| error.get_code());
        assert_eq!(result, tested.model.cancel_message(id).map_err(|error| error.get_code()));
    }

    async fn purge_queue(&mut self, index: usize) {
        let tested = &mut self.queues[index];
        let includes_in_flight = self.generator.draw_bool(50);
        self.log.lines.push(format!("{}: purge, includes_in_flight={includes_in_flight}", tested.name));
        let result = if includes_in_flight { tested.queue.purge_all().await } else { tested.queue.purge().await };
        assert_eq!(result, Ok(tested.model.purge_messages(includes_in_flight)), "number of purged messages");
    }

    fn advance_clock(&mut self) {
        let duration = self.generator.draw_duration(1..25);
        self.log.lines.push(format!("advance the clock by {duration:?}"));
        self.context.clock.advance(duration);
        for tested in &mut self.queues {
            tested.model.now = tested.model.now + duration;
        }
    }

    async fn restart_store(&mut self) {
        if self.context.kind == Kind::Memory {
            return;
        }
        self.log.lines.push("restart the store".to_owned());
        self.context.restart().await;
        for tested in &mut self.queues {
            tested.queue = self.context.siding.queue(tested.name).await.unwrap();
            tested.model.restart(self.context.kind == Kind::Postgres);
        }
    }
}

impl TestedQueue {
    /// The engine's API accepts a batch of stale receipts and `batch_by_group`, which [`Queue`] does not.
    fn get_handle(&self) -> &QueueHandle {
        self.queue.get_handle().expect("the store is local")
    }

    async fn assert_counts(&self) {
        let counts = self.queue.counts().await.unwrap();
        let actual = [counts.ready, counts.delayed, counts.in_flight, counts.dead, counts.bytes];
        let expected = [
            self.model.count_messages(MessageState::Ready),
            self.model.count_messages(MessageState::Delayed),
            self.model.count_messages(MessageState::InFlight),
            self.model.dead_letters.len() as u64,
            self.model.count_bytes(),
        ];
        assert_eq!(actual, expected, "[ready, delayed, in flight, dead, bytes] of queue {:?}", self.name);
    }

    fn assert_message(&self, actual: &StoredMessage) {
        let Some(expected) = self.model.messages.iter().find(|message| message.id == actual.id) else {
            panic!("queue {:?} has message #{}, which the model removed", self.name, parse_message_number(actual));
        };
        let spec = &expected.spec;
        let expected_state = expected.get_state(self.model.now);
        let expected_due_at = (expected_state != MessageState::Ready).then_some(expected.due_at);
        assert_eq!(actual.text().unwrap(), spec.build_body(), "body of {spec:?}");
        assert_eq!(actual.get_group(), spec.build_message().content.get_group(), "group of {spec:?}");
        assert_eq!(actual.priority, spec.priority, "priority of {spec:?}");
        assert_eq!(actual.state, expected_state, "state of {spec:?}");
        assert_eq!(actual.due_at, expected_due_at, "due time of {spec:?}");
        assert_eq!(actual.delivery_state.deliveries, expected.delivery_count, "delivery count of {spec:?}");
        assert_eq!(actual.delivery_state.failures, expected.failure_count, "failure count of {spec:?}");
    }

    async fn assert_messages(&self) {
        let stored_messages = self.queue.browse().limit(BROWSE_LIMIT).await.unwrap().messages;
        assert_eq!(stored_messages.len(), self.model.messages.len(), "message count of queue {:?}", self.name);
        for message in &stored_messages {
            self.assert_message(message);
        }
    }

    async fn assert_dead_letters(&self) {
        let page = self.queue.dead_letters().list().limit(BROWSE_LIMIT).await.unwrap();
        let mut actual = Vec::new();
        for message in &page.messages {
            let death = message.death().expect("a dead letter has a death record");
            actual.push((parse_message_number(message), death.reason));
        }
        let mut expected = self.model.dead_letters.clone();
        actual.sort_by_key(|(number, _)| *number);
        expected.sort_by_key(|(number, _)| *number);
        assert_eq!(actual, expected, "dead letters of queue {:?}", self.name);
    }
}

fn parse_message_number(message: &StoredMessage) -> u32 {
    message.text().unwrap().trim_end().parse().expect("the body is a padded message number")
}
