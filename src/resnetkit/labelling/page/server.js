// Requests to the server.

const NO_ANSWER = "The server does not answer, so nothing more can be saved. Start `resnet label` again, and this page will go on.";

let table;  // the one that this page writes. The server refuses a request that is meant for another.

export async function post(route, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" } };
  const response = await fetch(route, { ...options, body: JSON.stringify({ table, ...body }) })
    .catch(() => { throw new Error(NO_ANSWER); });
  const answer = await response.json().catch(() => ({ detail: `The server failed (${response.status}). See its terminal.` }));
  if (response.status === 410) location.reload();  // the server now has another table
  if (!response.ok) throw Object.assign(new Error(answer.detail), { status: response.status });
  table ??= answer.summary.table;
  return answer;
}
