// hash_keys.cjs KEY...: prints the hashes by which rabbitmq-stream-js-client routes in a super stream.
// Only its function is called, since the client cannot connect to RabbitMQ 3.10.
const { murmur32 } = require("rabbitmq-stream-js-client/dist/hash/murmur32");

console.log(JSON.stringify(process.argv.slice(2).map((key) => murmur32(key))));
