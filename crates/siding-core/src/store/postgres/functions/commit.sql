-- Applies a node's settlements and then its pushes, in one transaction. commits.rs reads the result's fields in order.

CREATE FUNCTION versioned.commit_changes(
    push_queue_ids int8[], batches_json text, message_sizes int4[], content_offsets int4[], contents bytea,
    manual_time int8, settlement_queue_ids int8[], settlements_json text, lock_wait_policy text,
    OUT sequences int8[], OUT refusals text[], OUT original_sequences int8[], OUT now int8,
    OUT settlement_numbers int4[], OUT matched_masks int8[], OUT error_codes text[]
) LANGUAGE plpgsql @planner_settings AS $$
DECLARE
    push_queues siding.queue[];
    settlement_queues siding.queue[];
    queue siding.queue;
    lock_ids int8[];
    applied_settlements bool[];
BEGIN
    -- For the lock, see `check_ordered_can_change`.
    PERFORM versioned.force_synchronous_commit(), pg_advisory_xact_lock_shared(hashtext('siding.order'), 0);
    push_queues := versioned.get_queues(push_queue_ids);
    settlement_queues := versioned.get_queues(settlement_queue_ids);

    -- These locks make limits and group order hold across nodes. Sorting them prevents deadlocks.
    FOREACH queue IN ARRAY push_queues LOOP
        IF coalesce(queue.max_messages, queue.max_bytes) IS NOT NULL THEN
            lock_ids := lock_ids || queue.id;
        END IF;
        IF queue.quota_bytes IS NOT NULL THEN
            lock_ids := lock_ids || queue.quota;
        END IF;
    END LOOP;
    FOREACH queue IN ARRAY settlement_queues LOOP
        IF queue.ordered THEN
            lock_ids := lock_ids || queue.id;
        END IF;
    END LOOP;
    IF lock_ids IS NOT NULL THEN
        PERFORM pg_advisory_xact_lock(lock_id) FROM (SELECT DISTINCT lock_id FROM unnest(lock_ids) lock_id ORDER BY lock_id) sorted;
    END IF;

    now := versioned.get_time(manual_time);
    IF settlement_queue_ids <> '{}' THEN
        SELECT * INTO settlement_numbers, matched_masks, error_codes, applied_settlements
        FROM versioned.apply_settlements(settlement_queues, settlements_json, now);
    END IF;
    IF push_queue_ids <> '{}' THEN
        SELECT * INTO sequences, refusals, original_sequences FROM versioned.enqueue(
            push_queues, versioned.decode_batches(batches_json), message_sizes, content_offsets, contents,
            applied_settlements, lock_wait_policy, now
        );
    END IF;
END $$;
