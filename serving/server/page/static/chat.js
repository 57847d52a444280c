// The conversation.

import { call, chunks } from "./api.js";
import { byId, count, element, sleep } from "./dom.js";
import { takeImages } from "./images.js";

const ENDINGS = { length: "cut at the token limit", abort: "cut by the server's shutdown" };

const turns = []; // each has a question, its images and its Reply
let running = null; // the AbortController of the reply in the making

const build = (node) =>
  typeof node === "string" ? node : element(node[0], node[1], node[2].map(build));

// Runs `change`, and follows the end of the conversation unless the reader has scrolled away.
function following(change) {
  const list = byId("turns");
  const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
  change();
  if (isAtEnd) list.scrollTop = list.scrollHeight;
}

class Reply {
  text = "";
  #shown = "";
  #rendering = null;
  #thought = element("p");
  #reasoning = element("details", { hidden: "" }, [
    element("summary", {}, ["Reasoning"]),
    this.#thought,
  ]);
  #answer = element("div", { class: "answer" });
  #note = element("p", { class: "note quiet" }, ["…"]);
  view = element("article", { "aria-busy": "true" }, [this.#reasoning, this.#answer, this.#note]);

  add({ reasoning, content }) {
    if (reasoning) {
      this.#reasoning.hidden = false;
      following(() => this.#thought.append(reasoning));
    }
    this.text += content ?? "";
    this.#rendering ??= this.#render().finally(() => (this.#rendering = null));
  }

  async end(note, isError) {
    await this.#rendering;
    await this.#render(); // of what came as the last rendering ended
    this.#note.classList.toggle("error", isError);
    following(() => this.#note.replaceChildren(note));
    this.view.setAttribute("aria-busy", "false");
  }

  // The server parses the Markdown. The pause keeps that to a tenth of the time, however long it is.
  async #render() {
    while (this.#shown !== this.text) {
      const [text, start] = [this.text, performance.now()];
      const { tree } = await call("page/markdown", { text }).catch(() => ({
        tree: [["pre", {}, [text]]],
      }));
      following(() => this.#show(tree.map(build)));
      this.#shown = text;
      if (running) await sleep(Math.min(1000, Math.max(60, 10 * (performance.now() - start))));
    }
  }

  // Blocks that have not changed stay, and so does a selection in them.
  #show(blocks) {
    const old = [...this.#answer.children];
    blocks.forEach((block, index) => {
      if (!old[index]) this.#answer.append(block);
      else if (!old[index].isEqualNode(block)) old[index].replaceWith(block);
    });
    old.slice(blocks.length).forEach((block) => block.remove());
  }
}

function content({ question, images }) {
  if (!images.length) return question;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return [...parts, { type: "text", text: question }];
}

function showQuestion({ question, images }) {
  const pictures = element("div", { class: "pictures" }, images.map((image) => image.view));
  return element("div", { class: "question" }, [pictures, question]);
}

function requestBody() {
  const system = byId("system").value;
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const turn of turns) {
    if (turn.reply.text || turn === turns.at(-1)) messages.push({ role: "user", content: content(turn) });
    if (turn.reply.text) messages.push({ role: "assistant", content: turn.reply.text });
  }
  const options = { include_usage: true, continuous_usage_stats: true };
  const body = { messages, stream: true, stream_options: options };
  for (const input of byId("sampling").querySelectorAll("input")) {
    if (input.value) body[input.name] = input.valueAsNumber;
  }
  if (byId("thinking").value) body.enable_thinking = byId("thinking").value === "true";
  return body;
}

// `first` and `last` are a chunk's usage and its time. The rate leaves out reading the prompt.
function figures(first, last) {
  if (!last) return [];
  const { completion_tokens: made, prompt_tokens: read, ...details } = last.usage;
  const rate = (1000 * (made - first.usage.completion_tokens)) / (last.ms - first.ms);
  return [
    `${count(made)} tokens`,
    ...(rate > 0 && rate < Infinity ? [`${rate.toFixed(1)} tokens/s`] : []),
    `${count(details.prompt_tokens_details.cached_tokens)} of ${count(read)} prompt tokens cached`,
    `${count(details.completion_tokens_details.accepted_prediction_tokens)} drafts accepted`,
  ];
}

async function answer(turn) {
  const reply = new Reply();
  if (turn.reply) turn.reply.view.replaceWith(reply.view);
  else byId("turns").append(showQuestion(turn), reply.view);
  turn.reply = reply;
  byId("turns").scrollTop = byId("turns").scrollHeight;
  setRunning(new AbortController());
  let first, last, ending, failure;
  try {
    for await (const chunk of chunks("v1/chat/completions", requestBody(), running.signal)) {
      last = { usage: chunk.usage, ms: performance.now() };
      first ??= last;
      for (const choice of chunk.choices) {
        reply.add(choice.delta);
        ending = ENDINGS[choice.finish_reason];
      }
    }
  } catch (error) {
    if (running.signal.aborted) ending = "stopped";
    else failure = error.message;
  }
  setRunning(null);
  await reply.end(failure ?? [...figures(first, last), ending].filter(Boolean).join(" · "), !!failure);
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = !!running;
  byId("stop").hidden = !running;
  byId("retry").disabled = byId("clear").disabled = !!running || !turns.length;
}

export function startChat() {
  const [form, message] = [byId("composer"), byId("message")];
  const hasKeyboard = matchMedia("(any-pointer: fine), (any-pointer: none)").matches;
  byId("keys").hidden = !hasKeyboard;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    const images = await takeImages();
    if (!message.value.trim() && !images.length) return;
    turns.push({ question: message.value, images });
    message.value = "";
    answer(turns.at(-1));
  };
  form.addEventListener("invalid", () => (byId("settings").open = true), true);
  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
    event.preventDefault();
    form.requestSubmit();
  };
  document.onkeydown = (event) => event.key === "Escape" ? running?.abort() : undefined;
  byId("stop").onclick = () => running.abort();
  byId("retry").onclick = () => form.reportValidity() && answer(turns.at(-1));
  byId("clear").onclick = () => {
    turns.length = 0;
    byId("turns").replaceChildren();
    setRunning(null);
  };
  // A button that hides or is disabled would take the keyboard's focus with it.
  for (const button of form.querySelectorAll("button")) {
    button.addEventListener("click", () => hasKeyboard && message.focus());
  }
}
