// read_one.cjs URL QUEUE: prints the next message as amqplib decodes it, in JSON.
const amqplib = require("amqplib");

async function main(url, queue) {
  const connection = await amqplib.connect(url);
  const channel = await connection.createChannel();
  const { properties, content } = await new Promise((resolve) => channel.consume(queue, resolve, { noAck: true }));
  console.log(JSON.stringify({ properties, body: content.toString("hex") }));
  await connection.close();
}

main(...process.argv.slice(2));
