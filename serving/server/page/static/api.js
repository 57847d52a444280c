// Calls the server, and asks for the API key when it wants one. The key stays in this tab.

import { byId } from "./dom.js";

let asking = null;

function askForKey() {
  const dialog = byId("key-dialog");
  asking ??= new Promise((resolve, reject) => {
    byId("key-reason").textContent = sessionStorage.apiKey
      ? "That key was refused. API key"
      : "This server needs its API key";
    dialog.onclose = () => {
      const key = byId("key").value.trim();
      asking = null;
      byId("key").value = "";
      if (key) resolve((sessionStorage.apiKey = key));
      else reject(new Error("This server needs its API key. Reload the page to enter it."));
    };
    dialog.showModal();
  });
  return asking;
}

async function request(path, body, signal) {
  for (;;) {
    const key = sessionStorage.apiKey;
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
      body: body && JSON.stringify(body),
      signal,
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const reply = await response.json().catch(() => null); // a proxy's error is not JSON
      throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
    }
    if (key === sessionStorage.apiKey) await askForKey();
  }
}

export const call = async (path, body) => (await request(path, body)).json();

export async function* chunks(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}
