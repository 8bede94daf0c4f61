// Requests to the studio. A failure is thrown as a Refusal, whose message is ready to show.

const UNREACHABLE =
  "The studio does not answer. If you stopped it, run mlx-stable studio again and open the address " +
  "that it prints. Your saved answers are safe, and a run goes on without it.";

export class Refusal extends Error {
  constructor({ message, field = null, photos = [] }) {
    super(message);
    this.field = field;
    this.photos = photos;
  }
}

export function get(path, query = {}) {
  return request(address(path, query), {});
}

export function post(path, body = {}, method = "POST") {
  return request(address(path), {
    method,
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });
}

export function upload(path, query, file) {
  return request(address(path, query), { method: "POST", body: file });
}

/** Wraps a request so that a reply which a later request has overtaken comes back as null. */
export function latestOnly(send) {
  let latest = 0;
  return async (...values) => {
    const ticket = ++latest;
    const reply = await send(...values);
    return ticket === latest ? reply : null;
  };
}

function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  const search = new URLSearchParams(given).toString();
  return `/api/${path}${search && "?"}${search}`;
}

async function request(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Refusal({ message: UNREACHABLE });
  });
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  const unexplained = `The studio failed with status ${response.status}. Its terminal shows the cause.`;
  throw new Refusal(reply?.error ?? { message: unexplained });
}
