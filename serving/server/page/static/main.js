// Starts the page, and shows the tab that the address names.

import { call } from "./api.js";
import { startChat } from "./chat.js";
import { byId, sleep } from "./dom.js";
import { startImages } from "./images.js";
import { showPool, showReport } from "./model.js";

let hasReport = false;

function showTrouble(error) {
  byId("trouble").textContent = error?.message ?? "";
  byId("trouble").hidden = !error;
}

function showTab() {
  const shown = location.hash === "#model" ? "model" : "chat";
  for (const name of ["chat", "model"]) {
    byId(`${name}-view`).hidden = name !== shown;
    byId(`${name}-tab`).ariaCurrent = name === shown ? "page" : null;
  }
  if (shown === "chat") return;
  showPool().catch(showTrouble);
  if (!hasReport) showReport().then(() => (hasReport = true), showTrouble);
}

async function start() {
  const [model] = (await call("v1/models")).data;
  byId("model-name").textContent = model.id;
  if (model.input_modalities?.includes("image")) startImages();
  for (;;) {
    await sleep(1000);
    if (document.hidden || byId("model-view").hidden) continue;
    await showPool().then(() => showTrouble(null), showTrouble);
  }
}

startChat();
window.onhashchange = showTab;
showTab();
start().catch(showTrouble);
