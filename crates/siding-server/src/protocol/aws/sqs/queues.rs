//! The actions that create, list, configure and tag queues.

use base64::{Engine as _, prelude::BASE64_URL_SAFE};
use siding::{DeadLetterTarget, QueueSettings};
use siding_core::{
    engine::{Engine, QueueHandle},
    store::Lifetime,
};

use super::{
    ActionContext, address,
    attributes::{self, AttributeTarget, TAGS_NOTE},
    error::build_missing_queue_error,
    input::{Input, StringMap, is_valid_identifier, require_parameter, validate_range},
};
use crate::{
    auth::principal::Principal,
    protocol::aws::{
        error::{AwsError, Result},
        output::{CollectionNames, Output},
    },
};

const MAX_TAGS: usize = 200;
const MAX_PAGE_SIZE: u64 = 1000;

impl AttributeTarget<'_> {
    /// Returns the queue and whether this call created it. `requested_attributes` and `tags` apply only to a new queue.
    async fn get_or_create_queue(
        &self,
        principal: &Principal,
        requested_attributes: &StringMap,
        tags: &StringMap,
    ) -> Result<(QueueHandle, bool)> {
        if let Some(queue) = self.engine.get_queue(self.app, self.name) {
            return Ok((queue, false));
        }
        let is_fifo = attributes::is_fifo_requested(requested_attributes);
        let base_name = if is_fifo { self.name.strip_suffix(".fifo") } else { Some(self.name) };
        if self.name.len() > 80 || !base_name.is_some_and(is_valid_identifier) {
            return Err(AwsError::invalid_value(
                "A queue's name can only include alphanumeric characters, hyphens, or underscores, 1 to 80 in length. A FIFO \
                 queue's must end with .fifo, and needs the attribute FifoQueue.",
            ));
        }
        let mut settings = principal.apply_login_quota(attributes::build_default_settings(is_fifo));
        self.apply_attributes(&mut settings, requested_attributes)?;
        apply_tags(&mut settings, tags)?;
        Ok(self.engine.declare_queue(self.app, self.name, Lifetime::Durable, || settings.clone()).await?)
    }
}

/// Creates a queue as CreateQueue does, or applies `requested_attributes` to the existing queue.
pub async fn declare_queue(
    engine: &Engine,
    app: &str,
    name: &str,
    requested_attributes: &StringMap,
) -> anyhow::Result<()> {
    let target = AttributeTarget { engine, app, name };
    let (queue, _) = target.get_or_create_queue(&Principal::Admin, requested_attributes, &StringMap::new()).await?;
    Ok(queue.try_update_settings(|settings| target.apply_attributes(settings, requested_attributes)).await?)
}

fn apply_tags(settings: &mut QueueSettings, tags: &StringMap) -> Result<()> {
    for (key, value) in tags {
        let other_tag_count = settings
            .notes
            .get(TAGS_NOTE)
            .and_then(|tags| tags.as_object())
            .map_or(0, |tags| tags.len() - usize::from(tags.contains_key(key)));
        if !(1..=128).contains(&key.chars().count()) || value.chars().count() > 256 || other_tag_count >= MAX_TAGS {
            return Err(AwsError::invalid_value(format_args!(
                "The tag `{key:.128}` cannot be set: a key has 1 to 128 characters, a value at most 256, and a queue at most {MAX_TAGS} tags."
            )));
        }
        attributes::set_note_entry(settings, TAGS_NOTE, key, Some(value));
    }
    Ok(())
}

impl ActionContext<'_> {
    pub(super) async fn create_queue(&self, input: Box<Input>, output: &mut Output<'_>) -> Result<()> {
        let name = input.queue_name.as_deref().ok_or_else(|| AwsError::from_missing_parameter("QueueName"))?;
        let target = AttributeTarget { engine: &self.state.engine, app: self.principal.get_default_app(), name };
        let requested_attributes = input.attributes.unwrap_or_default();
        let tags = input.tags.unwrap_or_default();
        let (queue, is_new) = target.get_or_create_queue(&self.principal, &requested_attributes, &tags).await?;
        if !is_new {
            let record = queue.get_record();
            let mut requested_settings = record.settings.clone();
            target.apply_attributes(&mut requested_settings, &requested_attributes)?;
            apply_tags(&mut requested_settings, &tags)?;
            self.require_equal_attributes(target.app, &record.settings, &requested_settings)?;
        }
        output.write_text_field("QueueUrl", &self.build_queue_url(&queue));
        Ok(())
    }

    /// CreateQueue succeeds on an existing queue only if it would change no tag and no attribute.
    fn require_equal_attributes(&self, app: &str, current: &QueueSettings, requested: &QueueSettings) -> Result<()> {
        if requested.notes.get(TAGS_NOTE) != current.notes.get(TAGS_NOTE) {
            return Err(AwsError::queue_name_exists(
                "A queue already exists with the same name and a different value for tags. Use TagQueue.",
            ));
        }
        let current = attributes::list_attributes(current, self.region, app);
        let requested = attributes::list_attributes(requested, self.region, app);
        let difference =
            current.iter().chain(&requested).find(|pair| !current.contains(pair) || !requested.contains(pair));
        if let Some((name, _)) = difference {
            return Err(AwsError::queue_name_exists(format_args!(
                "A queue already exists with the same name and a different value for attribute {name}"
            )));
        }
        Ok(())
    }

    pub(super) async fn get_queue_url(&self, input: &Input, output: &mut Output<'_>) -> Result<()> {
        let app = self.find_app(input.queue_owner.as_deref()).map_err(|_| build_missing_queue_error())?;
        let queue = self.state.engine.find_queue(&app, require_parameter(&input.queue_name, "QueueName")?).await?;
        output.write_text_field("QueueUrl", &self.build_queue_url(&queue));
        Ok(())
    }

    /// Writes one page of the URLs of the queues in `app` that satisfy `predicate`, and returns its length.
    fn write_queue_page(
        &self,
        app: &str,
        input: &Input,
        output: &mut Output<'_>,
        json_field: &str,
        predicate: impl Fn(&QueueHandle) -> bool,
    ) -> Result<usize> {
        let max_results = validate_range(input.max_results, "MaxResults", 1..=MAX_PAGE_SIZE)?;
        let previous_name = BASE64_URL_SAFE.decode(input.next_token.as_deref().unwrap_or_default());
        let previous_name = previous_name.map_err(|_| AwsError::invalid_value("Invalid NextToken value."))?;
        let mut queues = self.state.engine.list_queues(Some(app));
        queues.retain(|queue| *queue.get_name().as_bytes() > *previous_name && predicate(queue));
        let page = &queues[..queues.len().min(max_results.unwrap_or(MAX_PAGE_SIZE) as usize)];
        let names = CollectionNames { json_field, xml_element: "QueueUrl" };
        output.write_list(names, page, |output, queue| output.write_string(&self.build_queue_url(queue)));
        // SQS paginates only if the request has `MaxResults`.
        if max_results.is_some()
            && page.len() < queues.len()
            && let Some(last_queue) = page.last()
        {
            output.write_unescaped_field("NextToken", &BASE64_URL_SAFE.encode(last_queue.get_name()));
        }
        Ok(page.len())
    }

    pub(super) fn list_queues(&self, input: &Input, output: &mut Output<'_>) -> Result<()> {
        let prefix = input.queue_name_prefix.as_deref().unwrap_or_default();
        let has_prefix = |queue: &QueueHandle| queue.get_name().starts_with(prefix);
        self.write_queue_page(self.principal.get_default_app(), input, output, "QueueUrls", has_prefix)?;
        Ok(())
    }

    pub(super) async fn list_dead_letter_source_queues(&self, input: &Input, output: &mut Output<'_>) -> Result<()> {
        let dead_letter_queue = self.find_queue(input).await?;
        let is_source = |queue: &QueueHandle| is_dead_letter_source(queue, &dead_letter_queue);
        let source_count = self.write_queue_page(dead_letter_queue.get_app(), input, output, "queueUrls", is_source)?;
        if source_count == 0 {
            output.write_empty_list("queueUrls");
        }
        Ok(())
    }

    pub(super) async fn get_queue_attributes(&self, input: &Input, output: &mut Output<'_>) -> Result<()> {
        let queue = self.find_queue(input).await?;
        let settings = queue.fetch_settings().await?;
        let counts = queue.count_messages().await?;
        let mut values = vec![
            ("QueueArn", address::build_queue_arn(self.region, queue.get_app(), queue.get_name())),
            ("ApproximateNumberOfMessages", counts.ready.to_string()),
            ("ApproximateNumberOfMessagesNotVisible", counts.in_flight.to_string()),
            ("ApproximateNumberOfMessagesDelayed", counts.delayed.to_string()),
            ("CreatedTimestamp", queue.get_record().created_at.as_secs().to_string()),
            ("LastModifiedTimestamp", queue.get_record().modified_at.as_secs().to_string()),
        ];
        values.extend(attributes::list_attributes(&settings, self.region, queue.get_app()));
        let requested_names = input.attribute_names.as_deref().unwrap_or_default();
        let is_known = |name: &str| {
            name == "All"
                || attributes::OPTIONAL_ATTRIBUTES.contains(&name)
                || values.iter().any(|(known_name, _)| *known_name == name)
        };
        if let Some(unknown_name) = requested_names.iter().find(|name| !is_known(name)) {
            return Err(attributes::build_unknown_attribute_error(unknown_name));
        }
        values.retain(|(name, _)| requested_names.iter().any(|requested| requested == "All" || requested == name));
        output.write_string_map(CollectionNames { json_field: "Attributes", xml_element: "Attribute" }, values);
        Ok(())
    }

    pub(super) async fn set_queue_attributes(&self, input: &Input) -> Result<()> {
        let queue = self.find_queue(input).await?;
        let requested_attributes = input
            .attributes
            .as_ref()
            .filter(|requested_attributes| !requested_attributes.is_empty())
            .ok_or_else(|| AwsError::from_missing_parameter("Attribute.Name"))?;
        let target = AttributeTarget { engine: &self.state.engine, app: queue.get_app(), name: queue.get_name() };
        queue.try_update_settings(|settings| target.apply_attributes(settings, requested_attributes)).await
    }

    pub(super) async fn tag_queue(&self, input: &Input) -> Result<()> {
        let queue = self.find_queue(input).await?;
        let tags = input
            .tags
            .as_ref()
            .filter(|tags| !tags.is_empty())
            .ok_or_else(|| AwsError::from_missing_parameter("Tags"))?;
        queue.try_update_settings(|settings| apply_tags(settings, tags)).await
    }

    pub(super) async fn untag_queue(&self, input: &Input) -> Result<()> {
        let queue = self.find_queue(input).await?;
        let keys = input
            .tag_keys
            .as_ref()
            .filter(|keys| !keys.is_empty())
            .ok_or_else(|| AwsError::from_missing_parameter("TagKeys"))?;
        let remove_tags = |settings: &mut QueueSettings| {
            keys.iter().for_each(|key| attributes::set_note_entry(settings, TAGS_NOTE, key, None))
        };
        Ok(queue.update_settings(remove_tags).await?)
    }

    pub(super) async fn list_queue_tags(&self, input: &Input, output: &mut Output<'_>) -> Result<()> {
        let settings = self.find_queue(input).await?.fetch_settings().await?;
        let tags = settings.notes.get(TAGS_NOTE).and_then(|tags| tags.as_object()).into_iter().flatten();
        output.write_string_map(
            CollectionNames { json_field: "Tags", xml_element: "Tag" },
            tags.map(|(key, value)| (key, value.as_str().unwrap_or_default())),
        );
        Ok(())
    }
}

pub fn is_dead_letter_source(source: &QueueHandle, dead_letter_queue: &QueueHandle) -> bool {
    matches!(&source.get_record().settings.dead_letters, DeadLetterTarget::Queue { name } if name == dead_letter_queue.get_name())
}
