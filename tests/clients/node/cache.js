// Stores a session and applies a rate limit with ioredis, then prints the results as JSON.
const Redis = require("ioredis");
const { setTimeout: sleep } = require("node:timers/promises");

async function main() {
  const redis = new Redis(process.env.REDIS_URL, { maxRetriesPerRequest: 0 });
  redis.defineCommand("checkRateLimit", { numberOfKeys: 1, lua: process.argv[2] });

  const transaction = redis.multi().hset("visitor", { name: "Ada" }).pexpire("visitor", 300).hgetall("visitor");
  const [, storedSession] = (await transaction.exec()).at(-1);
  const allowed = await Promise.all(Array.from({ length: 5 }, () => redis.checkRateLimit("rate", 3, 60000)));
  await sleep(400);
  const expiredSession = await redis.hgetall("visitor");
  const configErrorName = await redis.config("SET", "maxmemory", "0").catch((error) => error.name);

  await redis.quit();
  console.log(JSON.stringify({ allowed, storedSession, expiredSession, configErrorName }));
}

main();
