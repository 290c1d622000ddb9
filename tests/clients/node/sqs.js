// Sends messages with the JavaScript SDK, consumes them with sqs-consumer, then prints the results as JSON.
const sdk = require("@aws-sdk/client-sqs");
const { Consumer } = require("sqs-consumer");

const [endpoint, accessKeyId, secretAccessKey] = process.argv.slice(2);
const createClient = (secret) =>
  new sdk.SQS({ endpoint, region: "us-east-1", maxAttempts: 1, credentials: { accessKeyId, secretAccessKey: secret } });
const captureError = (request) =>
  request.then(
    () => null,
    (error) => [error.name, error.Code, error.$metadata?.httpStatusCode],
  );

async function main() {
  const sqs = createClient(secretAccessKey);
  const { QueueUrl } = await sqs.createQueue({ QueueName: `js-${process.pid}-${Date.now()}` });
  // The SDK verifies the MD5 digest of each body.
  const MessageAttributes = { raw: { DataType: "Binary", BinaryValue: Uint8Array.of(0, 255) } };
  await sqs.sendMessage({ QueueUrl, MessageBody: "flaky é😀", MessageAttributes });
  const Entries = Array.from({ length: 10 }, (_, index) => ({ Id: `e${index}`, MessageBody: `job ${index}` }));
  const batchResponse = await sqs.sendMessageBatch({ QueueUrl, Entries });

  const handled = {};
  const consumer = Consumer.create({
    sqs,
    queueUrl: QueueUrl,
    batchSize: 4,
    waitTimeSeconds: 5,
    terminateVisibilityTimeout: true,
    messageAttributeNames: ["All"],
    messageSystemAttributeNames: ["ApproximateReceiveCount"],
    async handleMessage(message) {
      const receiveCount = Number(message.Attributes.ApproximateReceiveCount);
      if (message.Body.startsWith("flaky") && receiveCount < 3) throw new Error("intentional handler failure");
      handled[message.Body] = [receiveCount, [...(message.MessageAttributes?.raw.BinaryValue ?? [])]];
      return message;
    },
  });
  await new Promise((resolve, reject) => {
    let processedCount = 0;
    consumer.on("message_processed", () => {
      processedCount += 1;
      if (processedCount === 11) resolve();
    });
    consumer.on("error", reject);
    consumer.start();
  });
  consumer.stop({ abort: true });

  const { Attributes } = await sqs.getQueueAttributes({ QueueUrl, AttributeNames: ["All"] });
  return {
    handled,
    failedInBatch: batchResponse.Failed ?? null,
    remainingCounts: [Attributes.ApproximateNumberOfMessages, Attributes.ApproximateNumberOfMessagesNotVisible],
    missingQueue: await captureError(sqs.getQueueUrl({ QueueName: "missing" })),
    wrongSecret: await captureError(createClient("wrong").listQueues({})),
  };
}

main().then((report) => process.stdout.write(JSON.stringify(report), () => process.exit(0)));
