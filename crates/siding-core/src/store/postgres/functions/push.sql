-- The implementation of the `push` entry point. It runs with the caller's privileges, which are only the documented ones.

CREATE FUNCTION versioned.push_message(
    queue_name text, body bytea, headers jsonb, priority int4, delay interval, deliver_at timestamptz,
    expire_after interval, group_key text, dedupe_key text, unique_key text, app_name text
) RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE
    max_header_bytes constant int4 := 120 * 1024;
    key constant text := coalesce(dedupe_key, unique_key);
    -- The JSON form of `StoredMetadata` in records.rs.
    metadata constant jsonb := jsonb_strip_nulls(jsonb_build_object(
        'group', group_key,
        'key', nullif(jsonb_strip_nulls(jsonb_build_object('dedupe', dedupe_key, 'unique', unique_key)), '{}')
    )) || CASE WHEN headers IS NULL THEN '{}' ELSE jsonb_build_object('headers', headers) END;
    -- The first 256 bytes of metadata do not count.
    size_bytes constant int8 := length(body) + greatest(0, octet_length(metadata::text) - 256);
    encoded_metadata constant bytea := convert_to(coalesce(nullif(metadata, '{}')::text, ''), 'UTF8');
    queue siding.queue;
    batch versioned.push_batch;
    contents bytea;
    error_message text;
    header_bytes int8;
    now int8;
    effective_delay int8;
    result record;
BEGIN
    SELECT * INTO queue FROM siding.queue stored
    WHERE stored.name = convert_to(queue_name, 'UTF8') AND stored.app = convert_to(app_name, 'UTF8');
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = format('queue %L does not exist in app %L', queue_name, app_name),
            HINT = 'Open it once from the library, or run `siding queues create`.';
    END IF;
    error_message := CASE
        WHEN body IS NULL THEN 'body cannot be null'
        WHEN size_bytes > queue.max_message_bytes THEN
            format('the message is %s bytes, and queue %L accepts at most %s', size_bytes, queue_name, queue.max_message_bytes)
        WHEN priority NOT BETWEEN 0 AND 255 THEN format('priority is %s, but must be 0 to 255', priority)
        WHEN dedupe_key IS NOT NULL AND unique_key IS NOT NULL THEN 'give only one of dedupe_key and unique_key'
        WHEN delay IS NOT NULL AND deliver_at IS NOT NULL THEN 'give only one of delay and deliver_at'
        WHEN octet_length(group_key) NOT BETWEEN 1 AND 512 THEN
            format('group_key is %s bytes, but must be 1 to 512', octet_length(group_key))
        WHEN octet_length(key) NOT BETWEEN 1 AND 512 THEN
            format('dedupe_key or unique_key is %s bytes, but must be 1 to 512', octet_length(key))
        WHEN jsonb_typeof(headers) <> 'object'
            OR headers @? 'strict $.* ? (@.type() == "object" || @.type() == "array" || @.type() == "number" && @.abs() > 1e300)'
            THEN 'headers must be an object of strings, numbers, booleans and nulls'
    END;
    IF error_message IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = error_message;
    END IF;

    batch.queue_index := 1;
    batch.first_index := 1;
    batch.last_index := 1;
    batch.size_bytes := size_bytes;
    batch.priority := priority;
    batch.delay := extract(epoch FROM delay) * 1000000;
    batch.deliver_at := extract(epoch FROM deliver_at) * 1000000;
    batch.expire_after := extract(epoch FROM expire_after) * 1000000;
    batch.message_group := group_key;
    batch.keys := CASE WHEN key IS NOT NULL THEN ARRAY[key] END;
    batch.keys_are_unique := unique_key IS NOT NULL;

    -- As `Meta::get_header_bytes` counts them. The limit is `MAX_HEADER_BYTES`.
    IF headers IS NOT NULL THEN
        SELECT sum(octet_length(name) + 8 + CASE WHEN jsonb_typeof(value) = 'string' THEN octet_length(value #>> '{}') ELSE 0 END)
        INTO header_bytes FROM jsonb_each(headers) header (name, value);
    END IF;
    now := versioned.get_time();
    effective_delay := coalesce(batch.deliver_at - now, batch.delay, queue.delay);
    error_message := CASE
        WHEN header_bytes > max_header_bytes THEN
            format('headers are %s bytes; the limit is %s, so move large values to the body', header_bytes, max_header_bytes)
        WHEN effective_delay <= 0 THEN NULL
        WHEN effective_delay >= batch.expire_after THEN format(
            'the delay of %s seconds must be less than expire_after (%s), or the message would expire before it is delivered',
            trim_scale(effective_delay / 1e6), expire_after
        )
        WHEN effective_delay >= queue.retention THEN format(
            'the delay of %s seconds must be less than retention_seconds (%s) of queue %L, or the message would expire before it is delivered',
            trim_scale(effective_delay / 1e6), trim_scale(queue.retention / 1e6), queue_name
        )
    END;
    IF error_message IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = error_message;
    END IF;

    contents := int4send(length(encoded_metadata)) || int4send(length(body)) || encoded_metadata || body;
    SELECT * INTO result FROM versioned.enqueue_in_transaction(
        ARRAY[queue.id], ARRAY[batch], ARRAY[size_bytes::int4], ARRAY[0, length(contents)], contents, manual_time => NULL
    );
    IF result.sequences[1] IS NULL THEN
        RAISE undefined_object USING MESSAGE = format('queue %L in app %L was deleted during the push', queue_name, app_name);
    END IF;
    IF result.refusals[1] <> 'duplicate' THEN
        RAISE configuration_limit_exceeded USING MESSAGE =
            format('queue %L refused the push: it is at its limit (%s)', queue_name, result.refusals[1]);
    END IF;
    RETURN encode(int8send(queue.id) || int8send(coalesce(result.original_sequences[1], result.sequences[1])), 'hex')::uuid;
END $$;
