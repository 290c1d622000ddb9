// Publishes and consumes one message with amqplib, then prints its body and delivery mode as JSON.
const amqp = require("amqplib");

const queueOptionsByName = {
  durable: { durable: true },
  quorum: { durable: true, arguments: { "x-queue-type": "quorum" } },
};

async function main() {
  const connection = await amqp.connect(process.env.AMQP_URL);
  const channel = await connection.createChannel();
  const queueOptions = queueOptionsByName[process.argv[2]];
  if (queueOptions) await channel.assertQueue("orders", queueOptions);

  channel.sendToQueue("orders", Buffer.from("order 17"), { persistent: true });
  const message = await new Promise((resolve) => channel.consume("orders", resolve));
  channel.ack(message);

  await channel.close();
  await connection.close();
  console.log(JSON.stringify([message.content.toString(), message.properties.deliveryMode]));
}

main();
