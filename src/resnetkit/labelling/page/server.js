// Requests to the server. server.py has the routes.

export const CONFLICT = 409; // another tab or program has changed what the request is about
const OTHER_TABLE = 410;
const NO_ANSWER =
  "The server does not answer, so nothing more can be saved. " +
  "Start `resnet label` again, and this page will go on.";

// The table that this page writes. The server refuses a request that is meant for another.
let table;

// Returns the server's answer, or throws an Error with its message and its `status`.
export async function post(route, body) {
  let response;
  try {
    response = await fetch(route, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ table, ...body }),
    });
  } catch {
    throw new Error(NO_ANSWER);
  }
  let answer;
  try {
    answer = await response.json();
  } catch {
    answer = { detail: `The server failed (${response.status}). See its terminal.` };
  }
  if (response.status === OTHER_TABLE) location.reload();
  if (!response.ok) throw Object.assign(new Error(answer.detail), { status: response.status });
  table ??= answer.summary.table;
  return answer;
}
