// What `hloserve inspect` knows of the program, and the pool as it is now.

import { call } from "./api.js";
import { byId, count, element } from "./dom.js";

const LISTS = ["passes", "warnings", "parameters", "regions", "plain_ops"];

const facts = (pairs) =>
  pairs.flatMap(([name, value]) => [element("dt", {}, [name]), element("dd", {}, [value])]);

const counted = (counts, lead = "") =>
  Object.entries(counts).map(([what, number]) => `${lead}${number} × ${what}`);

function brief(value) {
  if (typeof value === "number") return count(value);
  if (value === null || typeof value !== "object") return String(value ?? "none");
  if (!Array.isArray(value)) return Object.entries(value).map(([k, v]) => `${k}: ${brief(v)}`).join(", ");
  const items = value.map(brief);
  return items.length > 1 && new Set(items).size === 1 ? `${items[0]} in every layer` : items.join(", ");
}

// Each layer repeats the same rows, so equal ones are shown once, with their number.
function section(title, pairs, isOpen = false) {
  const groups = [...Map.groupBy(pairs, String).values()];
  const rows = groups.map(([[name, value], ...same]) => [
    name,
    same.length ? `${same.length + 1} times: ${value}` : value,
  ]);
  const parts = [element("summary", {}, [title]), element("dl", {}, facts(rows))];
  return pairs.length ? element("details", isOpen ? { open: "" } : {}, parts) : "";
}

export async function showReport() {
  const report = await call("page/inspect");
  const { passes = [], warnings = [], parameters = [], regions = [], plain_ops: plain = [] } = report;
  const settings = Object.entries(report).filter(([name]) => !LISTS.includes(name));
  const effect = (pass) => [...counted(pass.changes), ...counted(pass.left, "left ")].join("\n");
  byId("report").replaceChildren(
    section("Warnings", warnings.map((warning) => ["warning", warning]), true),
    section("Session", settings.map(([name, value]) => [name, brief(value)]), true),
    section("Passes", passes.map((pass) => [pass.name, effect(pass) || "no change"]), true),
    section("Regions compiled for one row", regions.map((r) => [r.sources.join(", "), counted(r.ops).join(", ")])),
    section("Ops on the whole batch", plain.map((op) => [op.source ?? "", `${op.op}: ${op.reason}`])),
    section("Parameters", parameters.map((p) => [p.name ?? p.index, `${p.role}, ${p.type}`])),
  );
}

export async function showPool() {
  const pool = await call("page/pool");
  const share = (part, whole) => `${count(pool[part])} of ${count(pool[whole])}`;
  Object.assign(byId("pool-meter"), { max: pool.num_blocks, value: pool.used_blocks });
  byId("pool").replaceChildren(
    ...facts([
      ["Blocks in use", share("used_blocks", "num_blocks")],
      ["Choices", `${count(pool.running)} running, ${count(pool.waiting)} waiting`],
      ["Prompt tokens cached", share("cached_tokens", "prompt_tokens")],
      ["Tokens generated", count(pool.generated_tokens)],
      ["Drafts accepted", share("accepted_draft_tokens", "draft_tokens")],
      ["Preemptions", count(pool.preemptions)],
    ]),
  );
}
